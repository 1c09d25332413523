//! Finds the table of what the kernel exports to modules. It has the main variables, even where kallsyms
//! has only functions.

use xfilter_inspector::GuestVirt;

use crate::Region;

/// Every kernel with a network exports it, and has no other use for the name.
const ANCHOR: &[u8] = b"net_namespace_list\0";
const MAX_CANDIDATES: usize = 4;
const MAX_NAME_BYTES: usize = 512;
/// On each side of the anchor.
const MAX_EXPORTS: usize = 1 << 17;
const MIN_EXPORTS: usize = 100;

/// An entry has a value and a name, and from Linux 5.4 a namespace.
#[derive(Clone, Copy)]
struct Format {
    /// 8 for pointers, and from Linux 4.19 4 for distances.
    member_bytes: usize,
    members: usize,
}

impl Format {
    fn target(self, region: &Region, at: usize) -> Option<GuestVirt> {
        if self.member_bytes == 8 { region.pointer(at) } else { region.relative(at) }
    }

    fn entry(self, region: &Region, at: usize) -> Option<(&[u8], GuestVirt)> {
        let text = region.from(self.target(region, at + self.member_bytes)?)?;
        let is_in_name = |byte: &&u8| byte.is_ascii_alphanumeric() || **byte == b'_';
        let length = text.iter().take(MAX_NAME_BYTES).take_while(is_in_name).count();
        let name = text.get(..=length)?.strip_suffix(&[0]).filter(|name| !name.is_empty())?;
        Some((name, self.target(region, at)?))
    }

    fn table_around(self, region: &Region, entry: usize) -> Vec<(&[u8], GuestVirt)> {
        let size = self.members * self.member_bytes;
        let earlier =
            (1..MAX_EXPORTS).map_while(|it| self.entry(region, entry.checked_sub(it * size)?));
        let later = (0..MAX_EXPORTS).map_while(|it| self.entry(region, entry + it * size));
        earlier.chain(later).collect()
    }
}

impl Region {
    /// Each one's name and address, or none if there is no table.
    pub fn exports(&self) -> Vec<(&[u8], GuestVirt)> {
        let names = memchr::memmem::find_iter(&self.bytes, ANCHOR).take(MAX_CANDIDATES);
        let names: Vec<_> = names.map(|at| self.address(at)).collect();
        let tables = [4, 8].into_iter().flat_map(|member_bytes| {
            let [short, long] = [2, 3].map(|members| Format { member_bytes, members });
            let names = &names;
            (0..self.bytes.len())
                .step_by(member_bytes)
                .filter(move |at| {
                    short.target(self, at + member_bytes).is_some_and(|it| names.contains(&it))
                })
                .take(MAX_CANDIDATES)
                .flat_map(move |entry| [short, long].map(|it| it.table_around(self, entry)))
        });
        tables.filter(|table| table.len() >= MIN_EXPORTS).max_by_key(Vec::len).unwrap_or_default()
    }
}
