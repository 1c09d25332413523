//! Finds a domain's QEMU among this host's processes.
//!
//! Its `-uuid` alone does not tell: that is the domain's `<hwuuid>` if it has one, which other
//! domains may share, or have as their UUID. A running domain's name is unique and cannot change.

use std::fs;
use std::path::Path;

use uuid::Uuid;

struct CommandLine(Vec<u8>);

impl CommandLine {
    fn of(process: &Path) -> Self {
        Self(fs::read(process.join("cmdline")).unwrap_or_default())
    }

    fn values(&self, option: &str) -> impl Iterator<Item = &[u8]> {
        let words = self.0.split(|byte| *byte == 0);
        let pairs = words.clone().zip(words.skip(1));
        pairs.filter_map(move |(word, value)| (word == option.as_bytes()).then_some(value))
    }

    /// A comma ends the name, unless it is doubled.
    fn has_name(&self, name: &str) -> bool {
        let start = format!("guest={}", name.replace(',', ",,"));
        let rest = self.values("-name").next().and_then(|it| it.strip_prefix(start.as_bytes()));
        rest.is_some_and(|rest| rest.is_empty() || (rest[0] == b',' && !rest.starts_with(b",,")))
    }

    fn is_of(&self, name: &str, hardware: Uuid) -> bool {
        let is_it = |value| Uuid::try_parse_ascii(value) == Ok(hardware);
        self.has_name(name) && self.values("-uuid").any(is_it)
    }
}

/// The daemon may be on another host or in another pid namespace, where the id means something else.
pub fn process_of(thread: u64, name: &str, hardware: Uuid) -> Option<i32> {
    let status = fs::read(format!("/proc/{thread}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let pid = status.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok())?;
    CommandLine::of(Path::new(&format!("/proc/{pid}"))).is_of(name, hardware).then_some(pid)
}

/// Whether a domain of that name runs on this host, whatever any libvirt says.
pub fn has_qemu(name: &str) -> bool {
    let mut processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes.any(|process| CommandLine::of(&process.path()).has_name(name))
}

#[test]
fn domains_that_share_a_hardware_uuid_are_told_apart_by_name() {
    let shared = Uuid::max();
    let qemu = |name| CommandLine(format!("qemu\0-name\0guest={name}\0-uuid\0{shared}\0").into());
    let names = [("web", "web"), ("web2", "web2"), ("web,", "web,,"), ("web,a=1", "web,,a=1")];
    for (own, escaped) in names {
        for more in ["", ",debug-threads=on"] {
            let qemu = qemu(format!("{escaped}{more}"));
            assert!(names.iter().all(|(name, _)| qemu.is_of(name, shared) == (*name == own)));
            assert!(!qemu.is_of(own, Uuid::nil()));
        }
    }
}
