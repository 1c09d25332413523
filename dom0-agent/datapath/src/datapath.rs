//! One port's programs and maps.

use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use bytemuck::{bytes_of, cast_slice, pod_read_unaligned};
use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType, libbpf_sys as sys};
use xfilter_rules::{Action, Rule, RuleId};

use crate::attach::{Side, attach, attach_pinned};
use crate::shared::xf_cell;
use crate::skeleton::PortSkelBuilder;
use crate::{Control, Doing, Error, Flows, HoldDevice, Hook, Observations, PortPins, classifier};

pub use crate::shared::xf_counters as Counters;

const ONLY_KEY: &[u8] = &0u32.to_ne_bytes();

#[derive(Clone, Copy, Debug)]
pub enum Direction {
    FromGuest,
    ToGuest,
}

pub struct Datapath {
    pub control: Control,
    pub flows: Flows,
    pub hold: HoldDevice,
    pub observations: Observations,
    classifier: MapHandle,
    counters: MapHandle,
    hits: MapHandle,
    from_guest: OwnedFd,
    to_guest: OwnedFd,
    _hold_links: [Option<OwnedFd>; 2],
}

impl Datapath {
    /// Loads the programs for the port `ifindex`, without attaching them to it. With `pins`, the maps
    /// are pinned there, or taken over if they already are.
    pub fn load(ifindex: u32, hook: Hook, pins: Option<&PortPins>) -> Result<Self, Error> {
        let mut storage = MaybeUninit::uninit();
        let mut open =
            PortSkelBuilder::default().open(&mut storage).doing("open the BPF programs")?;
        if let Some(constants) = &mut open.maps.rodata_data {
            constants.port_ifindex = ifindex;
        }
        if let Some(pins) = pins {
            fs::create_dir_all(pins.folder()).doing("create the port's folder of BPF pins")?;
            for mut map in open.open_object_mut().maps_mut() {
                if map.name().as_encoded_bytes().starts_with(b"xf_") {
                    map.set_pin_path(pins.folder().join(map.name())).doing("pin a BPF map")?;
                }
            }
        }
        let loaded =
            open.load().doing("load the BPF programs (they need root, and Linux 5.10 or later)")?;
        let (maps, programs) = (&loaded.maps, &loaded.progs);

        let hold = HoldDevice::create().doing("create the tap for held packets")?;
        let hold_links = [
            attach(hook, programs.xf_to_agent.as_fd(), hold.ifindex, Side::Egress)?,
            attach(hook, programs.xf_from_agent.as_fd(), hold.ifindex, Side::Ingress)?,
        ];
        maps.xf_hold_device
            .update(ONLY_KEY, bytes_of(&hold.ifindex), MapFlags::ANY)
            .doing("register the tap for held packets")?;

        // Only descriptors are kept: the loader's own state is far larger.
        let keep = |map| MapHandle::try_from(map).doing("keep a BPF map");
        Ok(Self {
            control: Control::map(&keep(&maps.xf_control)?)?,
            flows: Flows(keep(&maps.xf_flows)?),
            hold,
            observations: Observations::open(keep(&maps.xf_observations)?)?,
            classifier: keep(&maps.xf_classifier)?,
            counters: keep(&maps.xf_counters)?,
            hits: keep(&maps.xf_hits)?,
            from_guest: programs
                .xf_from_guest
                .as_fd()
                .try_clone_to_owned()
                .doing("keep a program")?,
            to_guest: programs.xf_to_guest.as_fd().try_clone_to_owned().doing("keep a program")?,
            _hold_links: hold_links,
        })
    }

    /// Starts filtering the port. It goes on until [`PortPins::remove`], even if the agent ends.
    pub fn attach(&self, hook: Hook, pins: &PortPins) -> Result<(), Error> {
        // Answers are watched first, so that no attempt is seen without its answer.
        for (program, side) in [(&self.to_guest, Side::Egress), (&self.from_guest, Side::Ingress)] {
            attach_pinned(
                hook,
                program.as_fd(),
                pins.ifindex(),
                side,
                &pins.folder().join(side.pin_name()),
            )?;
        }
        Ok(())
    }

    /// Replaces the rules in one step, for open flows too.
    pub fn set_rules(&self, rules: &[(RuleId, Rule)]) -> Result<(), Error> {
        let cells = classifier::compile(rules.iter().map(|(id, rule)| (*id, rule)));
        let count = u32::try_from(cells.len()).doing("build the rule table")?;
        let options = sys::bpf_map_create_opts {
            sz: size_of::<sys::bpf_map_create_opts>() as _,
            map_flags: sys::BPF_F_INNER_MAP,
            ..Default::default()
        };
        let cell_size = u32::try_from(size_of::<xf_cell>()).doing("build the rule table")?;
        let table =
            MapHandle::create(MapType::Array, Some("xf_cells"), 4, cell_size, count, &options)
                .doing("create the rule table")?;
        let keys: Vec<u32> = (0..count).collect();
        table
            .update_batch(
                cast_slice(&keys),
                cast_slice(&cells),
                count,
                MapFlags::ANY,
                MapFlags::ANY,
            )
            .doing("fill the rule table")?;
        self.classifier
            .update(ONLY_KEY, bytes_of(&table.as_fd().as_raw_fd()), MapFlags::ANY)
            .doing("install the rule table")?;
        self.control.set_rules(
            !rules.is_empty(),
            rules.iter().any(|(_, rule)| rule.action == Action::Deny),
        );
        Ok(())
    }

    /// Hits in the kernel since the last call.
    pub fn take_hits(&self) -> Result<Vec<(RuleId, u64)>, Error> {
        if self.hits.keys().next().is_none() {
            return Ok(Vec::new());
        }
        let batch = self.hits.lookup_and_delete_batch(
            self.hits.max_entries(),
            MapFlags::ANY,
            MapFlags::ANY,
        );
        Ok(batch
            .doing("read hits")?
            .map(|(id, hits)| (pod_read_unaligned(&id), pod_read_unaligned(&hits)))
            .collect())
    }

    pub fn counters(&self) -> Result<Counters, Error> {
        type Fields = [u64; size_of::<Counters>() / 8];
        let per_cpu =
            self.counters.lookup_percpu(ONLY_KEY, MapFlags::ANY).doing("read counters")?;
        let mut total = Fields::default();
        for cpu in per_cpu.unwrap_or_default() {
            total.iter_mut().zip(pod_read_unaligned::<Fields>(&cpu)).for_each(|(sum, n)| *sum += n);
        }
        Ok(bytemuck::cast(total))
    }

    /// Runs a program over a frame without sending it. Returns the tc action and the mean time per run.
    pub fn dry_run(
        &self,
        direction: Direction,
        frame: &[u8],
        repeat: i32,
    ) -> Result<(i32, Duration), Error> {
        let program = match direction {
            Direction::FromGuest => &self.from_guest,
            Direction::ToGuest => &self.to_guest,
        };
        let mut options = sys::bpf_test_run_opts {
            sz: size_of::<sys::bpf_test_run_opts>() as _,
            data_in: frame.as_ptr().cast(),
            data_size_in: frame.len().try_into().doing("run a program")?,
            repeat,
            ..Default::default()
        };
        // SAFETY: the options point only at `frame`, with its length, and the kernel only reads it.
        let status = unsafe { sys::bpf_prog_test_run_opts(program.as_raw_fd(), &raw mut options) };
        nix::errno::Errno::result(status.max(-1)).doing("run a program")?;
        Ok((options.retval.cast_signed(), Duration::from_nanos(options.duration.into())))
    }
}
