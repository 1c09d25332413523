//! Guest text, made safe to show.

use std::ffi::c_char;
use std::fmt::Write;

/// Keeps letters, digits and printable ASCII, and writes every other byte as `\xNN`. So is the
/// double quote, which lets the result stand between quotes in a rule.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    let escape = |text: &mut String, bytes: &[u8]| {
        for byte in bytes {
            write!(text, "\\x{byte:02x}").expect("writing to a string cannot fail");
        }
    };
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if (matches!(c, ' '..='~') && c != '"') || c.is_alphanumeric() {
                text.push(c);
            } else {
                escape(&mut text, c.encode_utf8(&mut [0; 4]).as_bytes());
            }
        }
        escape(&mut text, chunk.invalid());
    }
    text
}

/// Whether [`printable`] makes this text only of the very same bytes. It does not escape a backslash,
/// so `\x0a` can stand for four bytes or for one, whereas systemd's `\x2d` is always four.
pub fn is_verbatim(text: &str) -> bool {
    let is_escape = |rest: &str| {
        let byte = rest.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok());
        byte.is_some_and(|byte| printable(&[byte]).len() > 1)
    };
    printable(text.as_bytes()) == text && !text.split(r"\x").skip(1).any(is_escape)
}

pub(crate) fn as_bytes(chars: &[c_char]) -> &[u8] {
    // SAFETY: the two types differ only in sign.
    unsafe { std::slice::from_raw_parts(chars.as_ptr().cast(), chars.len()) }
}

pub(crate) fn from_c(chars: &[c_char]) -> String {
    printable(as_bytes(chars).split(|byte| *byte == 0).next().unwrap_or_default())
}

#[test]
fn escapes_controls_quotes_and_broken_utf8() {
    let text = printable("é a\x1b[2J\n\"\u{202e}".as_bytes()) + &printable(b"\xff");
    assert_eq!(text, r"é a\x1b[2J\x0a\x22\xe2\x80\xae\xff");
}

#[test]
fn text_is_verbatim_unless_an_escape_could_have_made_it() {
    assert!(["nmap", "é", r"/system.slice/php\x2dfpm.service"].into_iter().all(is_verbatim));
    assert!(![r"a\x0a", r"\xff", "a\n", "\""].into_iter().any(is_verbatim));
}
