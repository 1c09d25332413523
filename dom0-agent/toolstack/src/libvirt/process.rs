//! Finds a domain's QEMU among this host's processes.
//!
//! Its `-uuid` alone does not tell: that is the domain's `<hwuuid>` if it has one, which other
//! domains may share, or have as their UUID. A running domain's name is unique and cannot change.

use uuid::Uuid;

use crate::process::{CommandLine, Process};

pub fn domain_name(qemu: &CommandLine) -> Option<String> {
    qemu.first_part("-name", "guest=")
}

fn is_of(qemu: &CommandLine, name: &str, hardware: Uuid) -> bool {
    domain_name(qemu).is_some_and(|own| own == name)
        && qemu.values("-uuid").any(|value| Uuid::try_parse(value) == Ok(hardware))
}

/// The daemon may be on another host or in another pid namespace, where the id means something else.
pub fn process_of(thread: u64, name: &str, hardware: Uuid) -> Option<i32> {
    Process::of_thread(thread).filter(|it| is_of(&it.command_line(), name, hardware)).map(|it| it.0)
}

/// Whether a domain of that name runs on this host, whatever any libvirt says.
pub fn has_qemu(name: &str) -> bool {
    Process::all().any(|process| domain_name(&process.command_line()).is_some_and(|it| it == name))
}

#[test]
fn domains_that_share_a_hardware_uuid_are_told_apart_by_name() {
    let shared = Uuid::max();
    let qemu = |name| CommandLine(format!("qemu\0-name\0guest={name}\0-uuid\0{shared}\0"));
    let names = [("web", "web"), ("web2", "web2"), ("web,", "web,,"), ("web,a=1", "web,,a=1")];
    for (own, escaped) in names {
        for more in ["", ",debug-threads=on"] {
            let qemu = qemu(format!("{escaped}{more}"));
            assert!(names.iter().all(|(name, _)| is_of(&qemu, name, shared) == (*name == own)));
            assert!(!is_of(&qemu, own, Uuid::nil()));
        }
    }
}
