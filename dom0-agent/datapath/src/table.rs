//! Rules as the programs search them.

use std::os::fd::{AsFd, AsRawFd};

use bytemuck::{bytes_of, cast_slice};
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType, libbpf_sys as sys};
use xfilter_rules::{Action, Rule, RuleId, Target};

use crate::shared::xf_cell;
use crate::{Doing, Error, classifier};

/// It never changes, so any number of guests can use one.
pub struct Table {
    pub(crate) cells: MapHandle,
    pub(crate) has_rules: bool,
    pub(crate) has_deny: bool,
}

impl Table {
    /// Attempts on `ignored` are not reported, and those on `listed` are held. This can take seconds.
    pub fn compile(
        rules: &[(RuleId, Rule)],
        ignored: &[Target],
        listed: &[Target],
    ) -> Result<Self, Error> {
        let compiled = classifier::compile(rules, ignored, listed);
        let count = u32::try_from(compiled.len()).doing("build the rule table")?;
        let options = sys::bpf_map_create_opts {
            sz: size_of::<sys::bpf_map_create_opts>() as _,
            map_flags: sys::BPF_F_INNER_MAP,
            ..Default::default()
        };
        let cell_size = u32::try_from(size_of::<xf_cell>()).doing("build the rule table")?;
        let cells =
            MapHandle::create(MapType::Array, Some("xf_cells"), 4, cell_size, count, &options)
                .doing("create the rule table")?;
        let (keys, any): (Vec<u32>, _) = ((0..count).collect(), MapFlags::ANY);
        cells
            .update_batch(cast_slice(&keys), cast_slice(&compiled), count, any, any)
            .doing("fill the rule table")?;
        Ok(Self {
            cells,
            has_rules: !(rules.is_empty() && ignored.is_empty() && listed.is_empty()),
            has_deny: rules.iter().any(|(_, rule)| rule.action == Action::Deny),
        })
    }
}

/// Where one guest's programs find their table.
pub struct TableSlot(pub(crate) MapHandle);

impl TableSlot {
    /// Replaces the rules in one step, and then waits for an RCU grace period, which is long on a
    /// busy host. Open flows keep their verdicts until [`crate::Datapath::renew`].
    pub fn install(&self, table: &Table) -> Result<(), Error> {
        let cells = table.cells.as_fd().as_raw_fd();
        self.0
            .update(bytes_of(&0u32), bytes_of(&cells), MapFlags::ANY)
            .doing("install the rule table")
    }
}
