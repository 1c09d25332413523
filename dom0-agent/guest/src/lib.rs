//! Access to a running guest: its machine, its memory and its kernel.

mod guest;
mod hardware;
pub mod library;
mod libvmi;
pub mod monitor;
mod probe;
mod qemu;
mod qemu_ram;
mod qmp;
mod recognise;
pub mod xen;

use std::io;
use std::path::PathBuf;

pub use guest::{Guest, Kernel, Liveness};
pub use hardware::{Hardware, Reader};
pub use probe::ProbeTarget;
pub use qemu::Qemu;
pub use recognise::{Source, Sources, Trial, recognise, verify};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot reach QEMU's monitor at {path:?} ({cause}); start QEMU with -qmp unix:PATH,server,nowait"
    )]
    Unreachable { path: PathBuf, cause: io::Error },
    #[error(
        "QEMU's monitor at {0:?} does not answer; it serves one client at a time, so give xFilter a -qmp socket of its own"
    )]
    Busy(PathBuf),
    #[error("unexpected answer from QEMU's monitor: {0}")]
    Monitor(String),
    #[error(
        "libvirt's library cannot be loaded ({0}); install libvirt0, or give --qmp and --tap for a bare QEMU"
    )]
    NoLibvirt(String),
    #[error("cannot reach libvirt at {uri:?} ({cause}); start libvirtd, or set libvirt.uri")]
    LibvirtUnreachable { uri: String, cause: String },
    #[error("libvirt: {0}")]
    Libvirt(String),
    #[error("Xen: {0}")]
    Xen(String),
    #[error("its toolstack has not been heard yet")]
    Unheard,
    #[error("its QEMU has no monitor for xFilter; run {0}, and restart it")]
    NoMonitor(String),
    #[error("the domain is not running")]
    NotRunning,
    #[error("it is migrating here, and is not read until all its memory has arrived")]
    Arriving,
    #[error("it has migrated to another host, or been saved")]
    Departed,
    #[error("LibVMI cannot be used ({0}); mend that, or choose another backend")]
    LibVmi(String),
    #[error("cannot use the domain's XML: {0}")]
    Xml(String),
    #[error("guest RAM is not readable ({0}); run the agent as root, in QEMU's pid namespace")]
    Unreadable(io::Error),
    #[error("{}, and no stored profile is for it; make one from its debug package with xfilter profile build", .0.as_ref().map_or("the kernel's own tables are not read".into(), ToString::to_string))]
    NoProfile(Option<xfilter_profiles::Error>),
    #[error(
        "Linux {release} has no type information (CONFIG_DEBUG_INFO_BTF), and no stored profile is for it; {}",
        .folder.as_ref().map_or("set profiles.btf to a folder that has its BTF, as BTFHub's archive may".into(), |it| format!("put {release}.btf or {release}.btf.tar.xz in {it:?}"))
    )]
    NoTypes { release: String, folder: Option<PathBuf> },
    #[error(
        "its kernel needs a BTF file, and {folder:?} cannot be searched ({cause}); correct profiles.btf"
    )]
    BtfFolder { folder: PathBuf, cause: io::Error },
    #[error(
        "{0} and {1} both fit its kernel, and they differ; choose one with xfilter profile build --btf FILE"
    )]
    SeveralFit(Source, Source),
    #[error("the profile {profile} is refused: {cause}; replace it with one from that very kernel")]
    Refused { profile: Source, cause: String },
    #[error("the guest does not run under QEMU")]
    NotInQemu,
    #[error("its kernel has just stopped")]
    Gone,
    #[error(transparent)]
    Kernel(#[from] xfilter_profiles::Error),
}

impl Error {
    /// Whether waiting is unlikely to cure it.
    pub fn is_lasting(&self) -> bool {
        use Error::*;
        matches!(
            self,
            NoProfile(_)
                | NoTypes { .. }
                | BtfFolder { .. }
                | SeveralFit(..)
                | Refused { .. }
                | LibVmi(_)
                | NoMonitor(_)
        )
    }
}
