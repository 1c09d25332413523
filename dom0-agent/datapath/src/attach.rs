//! Puts programs on an interface, beside whatever else the host has there.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use libbpf_rs::{TC_CUSTOM, TC_EGRESS, TC_INGRESS, TcHook, libbpf_sys as sys};
use netlink_packet_route::tc::TcHandle;

use crate::bpf_link::{self, Program, checked, create_link, pinned_link, replace_program};
use crate::netlink::{self, Filter, Interface, Kind, ROOT_MAJOR};
use crate::pins::PortPins;
use crate::{Doing, Error};

/// Ours among the interface's filters: first in line, under a handle that spells "xf".
const PRIORITY: u32 = 1;
const HANDLE: u32 = 0x7866;
/// Open vSwitch has the first priority for its rate limit, and on a root qdisc libvirt has it for a
/// filter that matches one firewall mark.
const SECOND_PRIORITY: u32 = 2;
/// The kernel takes no more on one side of an interface.
const MAX_TCX_PROGRAMS: u32 = 64;
/// These mark, among a port's pins, the qdiscs that were added for the filters.
const OWN_ROOT: &str = "root";
const OWN_CLSACT: &str = "clsact";
/// What a refusal fails to do.
pub(crate) const SHARE: &str = "share the port";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Tcx,
    Clsact,
}

impl Hook {
    /// tcx where the kernel has it, which is from 6.6.
    pub fn best() -> Self {
        const LOOPBACK: u32 = 1;
        if tcx_programs(LOOPBACK, Side::Ingress).is_ok() { Self::Tcx } else { Self::Clsact }
    }
}

/// Where a port's programs are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    Tcx,
    Clsact,
    /// A rate limit's ingress qdisc stands where clsact would. It has no egress side, so what goes
    /// to the guest is watched from the root qdisc.
    Ingress,
    /// The same, but the rate limit sees packets first, and held ones twice.
    BehindLimit,
}

#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub placement: Placement,
    /// What the guest sends leaves a macvtap by its egress, and enters any other port by its ingress.
    pub is_macvtap: bool,
}

/// On a hold device, the agent stands for the guest.
pub(crate) struct Programs {
    pub from_guest: Program,
    pub to_guest: Program,
}

impl Programs {
    /// Answers are watched first, so that no attempt is seen without its answer.
    pub fn sides(&self, is_macvtap: bool) -> [(Side, &Program); 2] {
        let [from, to] = if is_macvtap { [Side::Egress, Side::Ingress] } else { Side::BOTH };
        [(to, &self.to_guest), (from, &self.from_guest)]
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Ingress,
    Egress,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];

    /// The pin is the tcx link, or for a filter, which has none, an empty folder.
    pub fn pin_name(self) -> &'static str {
        match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        }
    }

    fn tcx_point(self) -> sys::bpf_attach_type {
        match self {
            Self::Ingress => sys::BPF_TCX_INGRESS,
            Self::Egress => sys::BPF_TCX_EGRESS,
        }
    }
}

/// The ids of the programs on that side, and then zeroes.
fn tcx_programs(ifindex: u32, side: Side) -> io::Result<[u32; MAX_TCX_PROGRAMS as usize]> {
    let mut ids = [0; MAX_TCX_PROGRAMS as usize];
    let mut query = sys::bpf_prog_query_opts {
        sz: size_of::<sys::bpf_prog_query_opts>() as _,
        prog_ids: ids.as_mut_ptr(),
        ..Default::default()
    };
    query.__bindgen_anon_1.count = MAX_TCX_PROGRAMS;
    // SAFETY: the options are initialised, and point only at `ids`, with its length.
    checked(unsafe {
        sys::bpf_prog_query_opts(ifindex.cast_signed(), side.tcx_point(), &raw mut query)
    })?;
    Ok(ids)
}

fn tcx_link(program: &Program, ifindex: u32, side: Side) -> Result<OwnedFd, Error> {
    create_link(program, ifindex, side.tcx_point(), sys::BPF_F_BEFORE).doing("attach with tcx")
}

fn pinned_tcx_link(program: &Program, ifindex: u32, side: Side, pin: &Path) -> Result<(), Error> {
    if let Some(link) = pinned_link(pin) {
        match replace_program(&link, program) {
            // Someone has detached it.
            Err(error) if error.raw_os_error() == Some(libc::ENOLINK) => {}
            replaced => return replaced.doing("replace the attached program"),
        }
        fs::remove_file(pin).doing("remove a detached link")?;
    }
    bpf_link::pin(&tcx_link(program, ifindex, side)?, pin)
}

fn filter(placement: Placement, program: BorrowedFd<'_>, ifindex: u32, side: Side) -> TcHook {
    let mut filter = TcHook::new(program);
    filter.ifindex(ifindex.cast_signed()).priority(PRIORITY).handle(HANDLE).replace(true);
    *match (side, placement) {
        (Side::Ingress, Placement::BehindLimit) => {
            filter.attach_point(TC_INGRESS).priority(SECOND_PRIORITY)
        }
        (Side::Ingress, _) => filter.attach_point(TC_INGRESS),
        (Side::Egress, Placement::Ingress | Placement::BehindLimit) => filter
            .attach_point(TC_CUSTOM)
            .parent(u32::from(ROOT_MAJOR) << 16, 0)
            .priority(SECOND_PRIORITY),
        (Side::Egress, _) => filter.attach_point(TC_EGRESS),
    }
}

fn add_filters(plan: Plan, programs: &Programs, ifindex: u32) -> Result<(), Error> {
    let Plan { placement, is_macvtap } = plan;
    for (side, program) in programs.sides(is_macvtap) {
        let mut filter = filter(placement, program.fd.as_fd(), ifindex, side);
        if placement == Placement::Clsact {
            filter.create().doing("add a clsact qdisc")?;
        }
        filter.attach().doing("add a tc filter")?;
    }
    Ok(())
}

/// For a device that ends with the agent. The programs stay for as long as it and the result do.
pub(crate) fn attach_own(
    hook: Hook,
    programs: &Programs,
    ifindex: u32,
) -> Result<Vec<OwnedFd>, Error> {
    match hook {
        Hook::Tcx => programs
            .sides(false)
            .into_iter()
            .map(|(side, program)| tcx_link(program, ifindex, side))
            .collect(),
        Hook::Clsact => {
            add_filters(Plan { placement: Placement::Clsact, is_macvtap: false }, programs, ifindex)
                .map(|()| Vec::new())
        }
    }
}

/// Finds a place ahead of the port's other filters, or says why there is none.
pub(crate) fn plan(hook: Hook, port: &PortPins) -> Result<Plan, Error> {
    let interface = netlink::interface(port.ifindex).doing("look at the port")?;
    let placement = place(hook, port, &interface)?;
    Ok(Plan { placement, is_macvtap: interface.kind == Kind::Macvtap })
}

fn place(hook: Hook, port: &PortPins, interface: &Interface) -> Result<Placement, Error> {
    let refuse = |cause: String| Err(cause).doing(SHARE);
    // On anything else, nothing tells which side has what the guest sends.
    if let Kind::Other(kind) = &interface.kind {
        return refuse(format!("it is a {kind} device, and only a tap or macvtap can be filtered"));
    }
    // What an earlier agent attached is replaced where it is.
    let pin = port.folder.join(Side::Egress.pin_name());
    if pin.is_file() || (hook == Hook::Tcx && !pin.is_dir()) {
        return Ok(Placement::Tcx);
    }

    const ADVICE: &str = "remove it, or use Linux 6.6 or later, where tcx needs no qdisc";
    let qdiscs = netlink::qdiscs(port.ifindex).doing("list the port's qdiscs")?;
    let is_shared = qdiscs.ingress.as_deref() == Some("ingress");
    // A root qdisc's filters cannot hold a packet.
    if is_shared && interface.kind == Kind::Macvtap {
        return refuse(format!("it is a macvtap with an ingress qdisc; {ADVICE}"));
    }
    let minors = [TcHandle::MIN_INGRESS, TcHandle::MIN_EGRESS];
    let mut shared = Placement::Ingress;
    for minor in minors.into_iter().take(if is_shared { 1 } else { 2 }) {
        let filters = netlink::filters(port.ifindex, TcHandle { major: u16::MAX, minor });
        let filters = filters.doing("list the port's filters")?;
        let mut priority = PRIORITY;
        if is_shared
            && filters.iter().any(|first| first.priority == PRIORITY && first.polices_and_continues)
        {
            (shared, priority) = (Placement::BehindLimit, SECOND_PRIORITY);
        }
        let rival = filters.iter().find(|other| other.priority == priority && other.kind != "bpf");
        if let Some(Filter { kind, .. }) = rival {
            return refuse(format!(
                "a {kind} filter has priority {priority} and would hide packets from xFilter; give it a later one, {ADVICE}"
            ));
        }
    }
    if !is_shared {
        return Ok(Placement::Clsact);
    }
    let Some((root, major)) = qdiscs.root else { return Ok(shared) };
    let filters = netlink::filters(port.ifindex, TcHandle { major, minor: 0 })
        .doing("list the port's filters")?;
    let is_harmless = |Filter { priority: at, kind, .. }: &Filter| {
        *at > SECOND_PRIORITY || kind == if *at == SECOND_PRIORITY { "bpf" } else { "fw" }
    };
    // Open vSwitch may pick an htb's class itself, and such packets skip its filters.
    let runs_filters = root == "prio" || (root == "htb" && !interface.is_on_open_vswitch);
    if major == ROOT_MAJOR && runs_filters && filters.iter().all(is_harmless) {
        return Ok(shared);
    }
    refuse(format!(
        "it has an ingress qdisc, and its root qdisc, {root}, would hide the guest's answers from xFilter; {ADVICE}"
    ))
}

/// Attaches past the agent's end. An earlier agent's programs are replaced with no packet in between.
pub(crate) fn attach(plan: Plan, programs: &Programs, port: &PortPins) -> Result<(), Error> {
    let Plan { placement, is_macvtap } = plan;
    let mark = |name| fs::create_dir_all(port.folder.join(name)).doing("record the attachment");
    if placement == Placement::Tcx {
        mark("")?;
        return programs.sides(is_macvtap).into_iter().try_for_each(|(side, program)| {
            pinned_tcx_link(program, port.ifindex, side, &port.folder.join(side.pin_name()))
        });
    }
    // Recorded first, so that no kill leaves a filter that nobody knows of.
    Side::BOTH.into_iter().try_for_each(|side| mark(side.pin_name()))?;
    let qdiscs = netlink::qdiscs(port.ifindex).doing("list the port's qdiscs")?;
    if placement == Placement::Clsact {
        leave_root(port);
        if qdiscs.ingress.is_none() {
            mark(OWN_CLSACT)?;
        }
    } else if qdiscs.root.is_none() {
        mark(OWN_ROOT)?;
        netlink::add_plain_root(port.ifindex).doing("add a root qdisc beside the rate limit")?;
    }
    add_filters(plan, programs, port.ifindex)?;
    if placement != Placement::BehindLimit {
        remove_filter(Placement::BehindLimit, port.ifindex, Side::Ingress);
    }
    Ok(())
}

/// Asks the kernel whether a port still has its programs, on any thread.
pub struct PortCheck {
    pub(crate) plan: Plan,
    pub(crate) programs: Arc<Programs>,
    pub(crate) port: PortPins,
}

impl PortCheck {
    /// It waits for the lock that every change to the host's network takes.
    pub fn is_attached(&self) -> bool {
        let Self { plan: Plan { placement, is_macvtap }, programs, port } = self;
        programs.sides(*is_macvtap).into_iter().all(|(side, program)| {
            // A link that has lost its pin has gone with it.
            if *placement == Placement::Tcx {
                return tcx_programs(port.ifindex, side).is_ok_and(|ids| ids.contains(&program.id));
            }
            let found = filter(*placement, program.fd.as_fd(), port.ifindex, side).query();
            port.folder.join(side.pin_name()).is_dir() && found.is_ok_and(|id| id == program.id)
        })
    }
}

/// Fails only if the interface or the filter has gone already.
fn remove_filter(placement: Placement, ifindex: u32, side: Side) {
    // Detaching ignores the program, but the type wants a descriptor.
    let _ = filter(placement, io::stderr().as_fd(), ifindex, side).detach();
}

fn leave_root(port: &PortPins) {
    remove_filter(Placement::Ingress, port.ifindex, Side::Egress);
    if fs::remove_dir(port.folder.join(OWN_ROOT)).is_ok() {
        let _ = netlink::remove_plain_root(port.ifindex);
    }
}

/// Removes whatever [`attach`] put there, and its clsact qdisc unless others use that by now: it
/// would keep a rate limit from being set.
pub(crate) fn detach(port: &PortPins) {
    let mut had_filters = false;
    for side in Side::BOTH {
        let pin = port.folder.join(side.pin_name());
        if let Some(link) = pinned_link(&pin) {
            let _ = link.detach();
        } else if pin.is_dir() {
            remove_filter(Placement::Clsact, port.ifindex, side);
            had_filters = true;
        }
    }
    if !had_filters {
        return;
    }
    remove_filter(Placement::BehindLimit, port.ifindex, Side::Ingress);
    leave_root(port);
    let is_empty = |minor| {
        netlink::filters(port.ifindex, TcHandle { major: u16::MAX, minor })
            .is_ok_and(|all| all.is_empty())
    };
    if port.folder.join(OWN_CLSACT).exists()
        && [TcHandle::MIN_INGRESS, TcHandle::MIN_EGRESS].into_iter().all(is_empty)
    {
        // This names the kind, so an ingress qdisc stays.
        let mut qdisc =
            filter(Placement::Clsact, io::stderr().as_fd(), port.ifindex, Side::Ingress);
        let _ = qdisc.attach_point(TC_INGRESS | TC_EGRESS).destroy();
    }
}

/// Runs a program over a frame without sending it, and returns its last result.
pub(crate) fn test_run(
    program: BorrowedFd<'_>,
    frame: &mut [u8],
    repeat: i32,
) -> Result<i32, Error> {
    let (data, size) =
        (frame.as_mut_ptr().cast::<libc::c_void>(), frame.len().try_into().doing("run a program")?);
    let mut options = sys::bpf_test_run_opts {
        sz: size_of::<sys::bpf_test_run_opts>() as _,
        data_in: data,
        data_size_in: size,
        data_out: data,
        data_size_out: size,
        repeat,
        ..Default::default()
    };
    // SAFETY: the options point only at `frame`, with its length.
    let status = unsafe { sys::bpf_prog_test_run_opts(program.as_raw_fd(), &raw mut options) };
    nix::errno::Errno::result(status.max(-1)).doing("run a program")?;
    Ok(options.retval.cast_signed())
}
