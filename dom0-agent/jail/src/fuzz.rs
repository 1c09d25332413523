//! The libFuzzer entry point for filter files, patterns and lines. `make fuzz` builds it.

use crate::{Definition, Filter, Lines};

/// A byte beyond ASCII stands for one of these, which mutation alone would take long to find.
const WORDS: [&str; 16] = [
    "<HOST>",
    "192.0.2.1",
    "2001:db8::1",
    "<F-CONTENT>",
    "</F-CONTENT>",
    "(?P<a>",
    "(?(a)",
    "(?!",
    "(?<=",
    ".*",
    "\nprefregex=",
    "\nignoreregex=",
    "\ndatepattern=",
    "%(a)s",
    "\na=",
    "é",
];

/// # Safety
///
/// `data` must point at `size` readable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, size: usize) -> i32 {
    // SAFETY: the caller promises it.
    let data = unsafe { std::slice::from_raw_parts(data, size) };
    let spelt = |byte: &u8| match byte {
        0..0x80 => char::from(*byte).to_string(),
        _ => WORDS[usize::from(*byte) % WORDS.len()].into(),
    };
    let text: String = data.iter().map(spelt).collect();
    let (file, log) = text.split_once('\0').unwrap_or((&text, "192.0.2.1"));
    let file = format!("[Definition]\ndatepattern={{NONE}}\nfailregex={file}");
    if let Ok(mut filter) = Definition::parse(&file).and_then(|it| Filter::new(&it)) {
        filter.find(data);
        let mut take = |line: Option<&[u8]>| _ = filter.find(line.unwrap_or_default());
        let mut lines = Lines::default();
        lines.feed(log.as_bytes(), &mut take);
        lines.finish(take);
    }
    0
}
