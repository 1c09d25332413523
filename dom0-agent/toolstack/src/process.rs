//! QEMUs among this host's processes.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use xfilter_datapath::Interfaces;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Process(pub i32);

impl Process {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        numbers_in(Path::new("/proc")).into_iter().flatten().map(Self)
    }

    pub(crate) fn of_thread(thread: u64) -> Option<Self> {
        let status = fs::read(format!("/proc/{thread}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok()).map(Self)
    }

    /// The QEMU that has written this file, if it still runs. It may know the folder by another path.
    pub(crate) fn of_pid_file(path: &Path) -> Option<Self> {
        let process = Self(fs::read_to_string(path).ok()?.trim().parse().ok()?);
        let own = process.command_line().values("-pidfile").next().map(fs::canonicalize)?;
        (own.ok()? == fs::canonicalize(path).ok()?).then_some(process)
    }

    fn file(self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.0).into()
    }

    pub(crate) fn name(self) -> String {
        fs::read_to_string(self.file("comm")).unwrap_or_default().trim_end().into()
    }

    /// A process in a tenant's container can bear any name, and hold taps of any name.
    pub(crate) fn shares_our_network(self) -> bool {
        self.shares_namespace("net")
    }

    pub(crate) fn shares_namespace(self, kind: &str) -> bool {
        let namespace = |folder: &Path| fs::read_link(folder.join(kind)).ok();
        namespace(&self.file("ns")) == namespace(Path::new("/proc/thread-self/ns"))
    }

    pub(crate) fn is_roots(self) -> bool {
        fs::metadata(self.file("")).is_ok_and(|folder| folder.uid() == 0)
    }

    /// Where a path of its own leads, in whatever container it runs.
    pub(crate) fn sees(self, path: &str) -> PathBuf {
        self.file(&format!("root{path}"))
    }

    pub(crate) fn command_line(self) -> CommandLine {
        CommandLine(
            String::from_utf8_lossy(&fs::read(self.file("cmdline")).unwrap_or_default()).into(),
        )
    }

    pub(crate) fn descriptors(self) -> io::Result<impl Iterator<Item = i32>> {
        numbers_in(&self.file("fd"))
    }

    /// The tap or macvtap that a descriptor is open on.
    pub(crate) fn tap_at(self, descriptor: i32, interfaces: &Interfaces) -> Option<String> {
        let device = fs::read_link(self.file(&format!("fd/{descriptor}"))).ok()?;
        match device.to_str()?.strip_prefix("/dev/")? {
            "net/tun" => {
                let info = fs::read_to_string(self.file(&format!("fdinfo/{descriptor}"))).ok()?;
                info.lines().find_map(|line| Some(line.strip_prefix("iff:")?.trim().into()))
            }
            macvtap => interfaces.name_of(macvtap.strip_prefix("tap")?.parse().ok()?),
        }
    }

    /// Sorted, and each once, however many queues it has.
    pub(crate) fn taps(self) -> io::Result<Vec<String>> {
        let interfaces = Interfaces::open()?;
        let taps = self.descriptors()?.filter_map(|it| self.tap_at(it, &interfaces));
        Ok(taps.collect::<std::collections::BTreeSet<_>>().into_iter().collect())
    }
}

fn numbers_in(folder: &Path) -> io::Result<impl Iterator<Item = i32> + use<>> {
    Ok(fs::read_dir(folder)?.flatten().filter_map(|it| it.file_name().to_str()?.parse().ok()))
}

pub(crate) struct CommandLine(pub String);

impl CommandLine {
    pub fn values(&self, option: &str) -> impl Iterator<Item = &str> {
        let words = self.0.split('\0');
        let pairs = words.clone().zip(words.skip(1));
        pairs.filter_map(move |(word, value)| (word == option).then_some(value))
    }

    /// The first part of an option's value, after its prefix. A comma ends it, unless it is doubled.
    pub fn first_part(&self, option: &str, prefix: &str) -> Option<String> {
        let value = self.values(option).find_map(|it| it.strip_prefix(prefix))?.replace(",,", "\0");
        value.split(',').next().map(|part| part.replace('\0', ","))
    }
}
