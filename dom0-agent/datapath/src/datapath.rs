//! One guest's programs and maps.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use bytemuck::{bytes_of, pod_read_unaligned};
use libbpf_rs::skel::{OpenSkel, Skel, SkelBuilder};
use libbpf_rs::{MapCore, MapFlags, MapHandle, PrintLevel};
use xfilter_detectors::{Needs, Observation, Sample, Watch};
use xfilter_inspector::ProbeFinding;
use xfilter_model::{FlowStart, HitCount};
use xfilter_rules::RuleId;

use crate::address_space::AddressSpaces;
use crate::attach::{self, Programs};
use crate::flow_table::FlowTable;
use crate::hold::HoldDevice;
pub use crate::shared::xf_counters as Counters;
use crate::shared::{XF_NOVEL_HITS_SHIFT, xf_flow_start, xf_observation, xf_sample};
use crate::skeleton::PortSkelBuilder;
use crate::{
    Buckets, Control, Doing, Error, Flows, GuestPins, HeldFrame, Histograms, Hook, Placement,
    PortCheck, Probe, Ring, Selection, TableSlots, probe, takeover,
};

const ONLY_KEY: &[u8] = &0u32.to_ne_bytes();

#[derive(Clone, Copy, Debug)]
pub enum Direction {
    FromGuest,
    ToGuest,
}

pub struct Datapath {
    pub control: Control,
    pub flows: Flows,
    pub observations: Ring<Observation>,
    pub samples: Ring<Option<(Sample, Option<ProbeFinding>)>>,
    pub histograms: Histograms,
    pub flow_starts: Ring<FlowStart>,
    pub table_slots: Arc<TableSlots>,
    pub probe: Probe,
    counters: MapHandle,
    hits: MapHandle,
    hold_devices: MapHandle,
    release_ports: MapHandle,
    on_port: Arc<Programs>,
    on_hold_device: Programs,
    ports: Vec<Port>,
    lost_findings: u64,
}

struct Port {
    ifindex: u32,
    hold: HoldDevice,
    _hold_links: Vec<OwnedFd>,
    /// `None` until the programs are on the port.
    placement: Option<Placement>,
}

/// Looking for a filter that has gone is routine, and every failure is returned anyway.
fn print_libbpf(_: PrintLevel, message: String) {
    if !message.contains("Kernel error message") {
        let _ = io::Write::write_all(&mut io::stderr(), message.as_bytes());
    }
}

impl Datapath {
    /// Loads the programs, without attaching them. With `pins`, the maps are pinned there, or taken
    /// over if they already are.
    pub fn load(pins: Option<&GuestPins>) -> Result<Self, Error> {
        libbpf_rs::set_print(Some((PrintLevel::Warn, print_libbpf)));
        let mut storage = MaybeUninit::uninit();
        let mut open =
            PortSkelBuilder::default().open(&mut storage).doing("open the BPF programs")?;
        let spaces = AddressSpaces::shared();
        if let (Some(constants), Ok(spaces)) = (&mut open.maps.rodata_data, &spaces) {
            (constants.task_mm_offset, constants.mm_number_offset) = spaces.offsets()?;
        }
        probe::share_scratch(&mut open.maps.scratch)?;
        let replaced = match pins {
            Some(pins) => takeover::pin(open.open_object_mut(), pins.folder())?,
            None => Vec::new(),
        };
        let loaded =
            open.load().doing("load the BPF programs (they need root, and Linux 5.10 or later)")?;
        takeover::refill(loaded.object(), &replaced)?;
        let (maps, programs) = (&loaded.maps, &loaded.progs);

        // Only descriptors are kept: the loader's own state is far larger.
        let keep = |map| MapHandle::try_from(map).doing("keep a BPF map");
        let cache = FlowTable::map(&keep(&maps.xf_flow_table)?)?;
        takeover::carry_flows(&replaced, &cache)?;
        Ok(Self {
            control: Control::map(&keep(&maps.xf_control)?)?,
            flows: Flows { cache, denied_openings: keep(&maps.xf_denied)? },
            observations: Ring::open::<xf_observation>(keep(&maps.xf_observations)?)?,
            samples: Ring::open::<xf_sample>(keep(&maps.samples)?)?,
            histograms: Histograms::map(&keep(&maps.xf_histograms)?)?,
            flow_starts: Ring::open::<xf_flow_start>(keep(&maps.xf_flow_starts)?)?,
            table_slots: Arc::new(TableSlots {
                slots: keep(&maps.xf_tables)?,
                buckets: Buckets(keep(&maps.xf_buckets)?),
            }),
            probe: Probe::open(&keep(&maps.xf_probe)?, keep(&maps.xf_findings)?, spaces)?,
            counters: keep(&maps.xf_counters)?,
            hits: keep(&maps.xf_hits)?,
            hold_devices: keep(&maps.xf_hold_devices)?,
            release_ports: keep(&maps.release_ports)?,
            on_port: Programs::keep(&programs.xf_from_guest, &programs.xf_to_guest)?.into(),
            on_hold_device: Programs::keep(&programs.xf_from_agent, &programs.xf_to_agent)?,
            ports: Vec::new(),
            lost_findings: 0,
        })
    }

    fn port(&self, ifindex: u32) -> Option<&Port> {
        self.ports.iter().find(|port| port.ifindex == ifindex)
    }

    /// Makes ready to take a port's held packets.
    pub fn open_port(&mut self, ifindex: u32, hook: Hook) -> Result<(), Error> {
        if self.port(ifindex).is_some_and(|port| port.hold.is_up()) {
            return Ok(());
        }
        self.close_port(ifindex);
        let hold = HoldDevice::create().doing("create the tap for held packets")?;
        let hold_links = attach::attach_own(hook, &self.on_hold_device, hold.ifindex)?;
        let (port, device) = (bytes_of(&ifindex), bytes_of(&hold.ifindex));
        self.release_ports
            .update(device, port, MapFlags::ANY)
            .and_then(|()| self.hold_devices.update(port, device, MapFlags::ANY))
            .doing("register the tap for held packets")?;
        self.ports.push(Port { ifindex, hold, _hold_links: hold_links, placement: None });
        Ok(())
    }

    fn close_port(&mut self, ifindex: u32) {
        for port in self.ports.extract_if(.., |port| port.ifindex == ifindex) {
            let _ = self.release_ports.delete(bytes_of(&port.hold.ifindex));
        }
    }

    /// Starts filtering a port, or puts back what is missing there. That goes on until
    /// [`Self::detach`], even if the agent ends.
    ///
    /// If it fails, what an earlier agent attached stays, unless the port cannot be shared any more.
    pub fn attach(&mut self, ifindex: u32, hook: Hook, pins: &GuestPins) -> Result<(), Error> {
        let is_adopted = pins.ports().contains(&ifindex);
        let placed = attach::plan(hook, &pins.port(ifindex)).and_then(|placement| {
            self.open_port(ifindex, hook)?;
            attach::attach(placement, &self.on_port, &pins.port(ifindex)).map(|()| placement)
        });
        let placement = match placed {
            Ok(placement) => placement,
            Err(error) if is_adopted && error.action != attach::SHARE => return Err(error),
            Err(error) => return self.detach(ifindex, pins).and(Err(error)),
        };
        for port in self.ports.iter_mut().filter(|port| port.ifindex == ifindex) {
            port.placement = Some(placement);
        }
        Ok(())
    }

    pub fn detach(&mut self, ifindex: u32, pins: &GuestPins) -> Result<(), Error> {
        pins.port(ifindex).remove()?;
        self.close_port(ifindex);
        Ok(())
    }

    pub fn placement(&self, ifindex: u32) -> Option<Placement> {
        self.port(ifindex)?.placement
    }

    /// A way to see whether the port is still as [`Self::attach`] left it. `None` if it plainly is not.
    pub fn check(&self, ifindex: u32, pins: &GuestPins) -> Option<PortCheck> {
        let placement = self.port(ifindex).filter(|port| port.hold.is_up())?.placement?;
        Some(PortCheck { placement, programs: Arc::clone(&self.on_port), port: pins.port(ifindex) })
    }

    /// Whether the port's hold device is still up. Asking waits for no lock.
    pub fn can_hold(&self, ifindex: u32) -> bool {
        self.port(ifindex).is_some_and(|port| port.hold.is_up())
    }

    /// [`Self::check`] for every port.
    pub fn checks(&self, pins: &GuestPins) -> Option<Vec<PortCheck>> {
        self.ports.iter().map(|port| self.check(port.ifindex, pins)).collect()
    }

    /// Where [`Self::attach`] would put the programs now.
    pub fn plan(ifindex: u32, hook: Hook, pins: &GuestPins) -> Result<Placement, Error> {
        attach::plan(hook, &pins.port(ifindex))
    }

    /// Each becomes readable when a packet is held.
    pub fn queues(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.ports.iter().map(|port| port.hold.as_fd())
    }

    /// The next held packet. Ports take turns.
    pub fn receive(&mut self) -> io::Result<Option<HeldFrame>> {
        let queued = self.control.queued();
        for _ in 0..self.ports.len() {
            self.ports.rotate_left(1);
            while let Some(held) = self.ports[0].hold.receive()? {
                self.control.served_one();
                match self.probe.unstamp(held) {
                    None => self.lost_findings += 1,
                    whole => return Ok(whole),
                }
            }
        }
        self.control.drained(queued);
        Ok(None)
    }

    /// Sends the packet on from the port that it came from. To drop a packet, do not release it.
    pub fn release(&self, held: &HeldFrame) -> io::Result<()> {
        let port = self.ports.iter().find(|port| port.hold.ifindex == held.device);
        port.ok_or(io::ErrorKind::NotFound)?.hold.release(held)
    }

    /// How many packets found a queue full.
    pub fn overflowed(&self) -> u64 {
        let in_taps: u64 = self.ports.iter().filter_map(|port| port.hold.overflowed().ok()).sum();
        in_taps + self.lost_findings
    }

    pub fn watch(&self, watch: &Watch) {
        self.histograms.mark(&watch.marks);
        self.control.watch(watch);
    }

    /// Changes over to these tables, and voids every cached verdict.
    pub fn renew(&self, tables: Selection, needs: &Needs) {
        self.control.provide(needs);
        self.control.select(tables);
    }

    /// Hits in the kernel since the last call.
    pub fn take_hits(&self) -> Result<Vec<(RuleId, HitCount)>, Error> {
        if self.hits.keys().next().is_none() {
            return Ok(Vec::new());
        }
        let batch = self.hits.lookup_and_delete_batch(
            self.hits.max_entries(),
            MapFlags::ANY,
            MapFlags::ANY,
        );
        let split = |both: u64| HitCount {
            all: both & ((1 << XF_NOVEL_HITS_SHIFT) - 1),
            novel: both >> XF_NOVEL_HITS_SHIFT,
        };
        let batch = batch.doing("read hits")?;
        Ok(batch
            .map(|(id, hits)| (pod_read_unaligned(&id), split(pod_read_unaligned(&hits))))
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

    /// Runs a program over a frame without sending it. Returns the last tc action.
    pub fn dry_run(&self, direction: Direction, frame: &[u8], repeat: i32) -> Result<i32, Error> {
        let program = match direction {
            Direction::FromGuest => &self.on_port.ingress.fd,
            Direction::ToGuest => &self.on_port.egress.fd,
        };
        attach::test_run(program.as_fd(), &mut frame.to_vec(), repeat)
    }

    /// The frame as it would leave the port.
    pub fn as_sent(&self, frame: &[u8]) -> Result<Vec<u8>, Error> {
        let mut frame = frame.to_vec();
        attach::test_run(self.on_port.ingress.fd.as_fd(), &mut frame, 1).map(|_| frame)
    }
}
