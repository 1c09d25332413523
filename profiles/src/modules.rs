//! The types of subsystems that are modules.
//!
//! Those are in each module's own BTF, which the kernel keeps on its heap from Linux 5.11. So they can be
//! read only once the module is loaded, which a scanner's first socket may be the cause of.

use std::collections::BTreeMap;

use xfilter_inspector::{AddressSpace, GuestVirt};

use crate::schema::name;
use crate::{Btf, Names, Profile};

const MAX_MODULES: usize = 1024;
const MAX_MODULE_BTF_BYTES: u64 = 4 << 20;
/// Twice the largest that is known. Verdicts wait while it is read.
const MAX_KERNEL_BTF_BYTES: u64 = 16 << 20;
/// A read fails if the guest overtakes it.
const TRIES: u8 = 3;
const NAME_BYTES: usize = 16;

const MODULE_LIST: &str = "btf_module.list";
const MODULE_BTF: &str = "btf_module.btf";
const BTF_NAME: &str = "btf.name";
const BTF_DATA: &str = "btf.data";
const BTF_SIZE: &str = "btf.data_size";
pub(crate) const TYPE_PATHS: [&str; 5] = [MODULE_LIST, MODULE_BTF, BTF_NAME, BTF_DATA, BTF_SIZE];
pub(crate) const VIRTIO_QUEUE: &str = "vring_virtqueue.vq.list";

/// Each module, and a member that the kernel has if it is built in.
const WANTED: [(&str, &str); 4] = [
    ("virtio_ring", VIRTIO_QUEUE),
    ("af_packet", "packet_sock.num"),
    ("ipv6", "inet6_ifaddr.addr"),
    ("nf_conntrack", "nf_conn.tuplehash"),
];

pub(crate) fn have_types(profile: &Profile) -> bool {
    profile.symbols.contains_key(name::MODULE_TYPES) && profile.bytes(MODULE_BTF).is_some()
}

/// Waits for the modules whose types a profile lacks. Each is read once, or tried a few times.
#[derive(Clone, Default)]
pub struct ModuleWatch {
    awaited: Vec<&'static str>,
    /// The first in the kernel's list, at the last look.
    newest: Option<u64>,
    failures: u8,
}

impl ModuleWatch {
    pub fn new(profile: &Profile) -> Self {
        let lacking =
            WANTED.iter().filter(|(_, it)| have_types(profile) && profile.bits(it).is_none());
        Self { awaited: lacking.map(|(module, _)| *module).collect(), ..Self::default() }
    }

    /// The profile with more types, if one has been loaded. Until then a look reads one word.
    pub fn look(
        &mut self,
        profile: &Profile,
        (space, text): (&AddressSpace<'_>, GuestVirt),
        names: impl FnOnce() -> Names,
    ) -> Option<Profile> {
        let is_waiting = !self.awaited.is_empty() && self.failures < TRIES;
        let head = is_waiting.then(|| profile.address(text, name::MODULE_TYPES).ok())??;
        let newest = space.word(head);
        if std::mem::replace(&mut self.newest, newest) == newest {
            return None;
        }
        let kernel = Kernel { profile, space };
        let mut loaded = BTreeMap::new();
        for (name, btf) in kernel.modules(head) {
            let name = name.split(|byte| *byte == 0).next();
            loaded.extend(
                self.awaited.iter().find(|it| name == Some(it.as_bytes())).map(|it| (*it, btf)),
            );
        }
        if loaded.is_empty() {
            return None;
        }
        let extended = kernel.with_types(text, loaded.values(), &names());
        match extended {
            Some(_) => self.awaited.retain(|it| !loaded.contains_key(it)),
            None => (self.newest, self.failures) = (None, self.failures + 1),
        }
        extended
    }
}

struct Kernel<'a> {
    profile: &'a Profile,
    space: &'a AddressSpace<'a>,
}

impl Kernel<'_> {
    fn member(&self, base: u64, path: &str) -> Option<GuestVirt> {
        Some(GuestVirt(base) + self.profile.bytes(path)?.into())
    }

    /// The start of each one's name, and its `struct btf`.
    fn modules(&self, head: GuestVirt) -> impl Iterator<Item = ([u8; NAME_BYTES], u64)> {
        let describe = |node: u64| {
            let module = node.wrapping_sub(self.profile.bytes(MODULE_LIST)?.into());
            let btf = self.space.word(self.member(module, MODULE_BTF)?)?;
            Some((self.space.array(self.member(btf, BTF_NAME)?)?, btf))
        };
        std::iter::successors(self.space.word(head), |node| self.space.word(GuestVirt(*node)))
            .take(MAX_MODULES)
            .take_while(move |node| *node != head.0)
            .filter_map(describe)
    }

    fn with_types<'b>(
        &self,
        text: GuestVirt,
        modules: impl Iterator<Item = &'b u64>,
        names: &Names,
    ) -> Option<Profile> {
        let [start, stop] = name::BTF.map(|name| self.profile.address(text, name).ok());
        let size = stop?.0.checked_sub(start?.0).filter(|size| *size <= MAX_KERNEL_BTF_BYTES)?;
        let (own, mut extended) = (self.copy(start?, size)?, self.profile.clone());
        for module in modules {
            extended.add_types(
                &Btf::parse(&own).ok()?.and_module(&self.data_of(*module)?).ok()?,
                names,
            );
        }
        Some(extended)
    }

    fn data_of(&self, btf: u64) -> Option<Vec<u8>> {
        let size = u32::from_le_bytes(self.space.array(self.member(btf, BTF_SIZE)?)?);
        let data = GuestVirt(self.space.word(self.member(btf, BTF_DATA)?)?);
        self.copy(data, MAX_MODULE_BTF_BYTES.min(size.into()))
    }

    fn copy(&self, at: GuestVirt, size: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; size.try_into().ok()?];
        self.space.read(at, &mut bytes).then_some(bytes)
    }
}
