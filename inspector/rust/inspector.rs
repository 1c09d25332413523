//! Calls into the inspector for one boot of one guest.

use std::collections::HashMap;
use std::ffi::c_void;

use crate::memory::describe;
use crate::sys::*;
use crate::text::as_bytes;
use crate::{
    Details, Filter, Found, GuestVirt, Memory, ProbeFinding, Query, Socket, Task, printable,
};

/// A step is a task, a descriptor or a table entry.
const MAX_STEPS: u64 = 2_000_000;
/// For a lookup in memory that takes a system call to read, so that it too ends within a second.
const MAX_SLOW_STEPS: u64 = 200_000;
/// A listing takes far longer than a lookup, so a busy guest overtakes it more often.
const LISTING_TRIES: usize = 20;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("guest memory keeps changing under the reader, or does not fit the profile")]
    Torn,
    #[error("the guest has more than {MAX_STEPS} tasks and descriptors, or a damaged list")]
    TooManySteps,
}

#[derive(Clone, Copy, Debug)]
pub enum Method<'a> {
    Tables,
    /// With a filter, only its processes' sockets are visited.
    Traversal(Option<&'a Filter>),
}

/// Which a guest uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cgroups {
    None,
    /// Only in systemd's hierarchy, where sockets have none.
    Version1,
    Version2,
    /// Its profile does not say enough.
    Unknown,
}

#[derive(Clone)]
pub struct Inspector {
    profile: Box<xf_profile>,
    memo: Box<xf_memo>,
    lookups: Vec<xf_lookup>,
}

impl Inspector {
    pub fn new(profile: xf_profile) -> Self {
        Self { profile: Box::new(profile), memo: Box::default(), lookups: Vec::new() }
    }

    /// The result points into `self` and at `memory`.
    fn guest(&mut self, memory: &&dyn Memory) -> xf_guest {
        xf_guest {
            memory: describe(memory),
            profile: &raw const *self.profile,
            memo: &raw mut *self.memo,
            max_steps: MAX_STEPS,
        }
    }

    pub fn senders(
        &mut self,
        memory: &dyn Memory,
        method: Method<'_>,
        queries: &[Query],
    ) -> Vec<Found> {
        let count = |values: usize| u32::try_from(values).expect("far fewer than 2^32");
        if self.lookups.len() < queries.len() {
            self.lookups.resize_with(queries.len(), xf_lookup::default);
        }
        for (lookup, query) in self.lookups.iter_mut().zip(queries) {
            lookup.flow = query.into();
        }
        let (method, filter) = match method {
            Method::Tables => (XF_BY_TABLES, None),
            Method::Traversal(filter) => (XF_BY_TRAVERSAL, filter),
        };
        let filter = filter.map(|Filter { pids, uids }| xf_filter {
            pids: pids.as_ptr(),
            pid_count: count(pids.len()),
            uids: uids.as_ptr(),
            uid_count: count(uids.len()),
        });
        let filter = filter.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        let guest = xf_guest { max_steps: steps_for_lookup(memory), ..self.guest(&memory) };
        let lookups = self.lookups.as_mut_ptr();
        // SAFETY: everything pointed at outlives the call, and there are at least that many lookups.
        unsafe { xf_find_senders(&raw const guest, method, filter, lookups, count(queries.len())) };
        self.lookups[..queries.len()].iter().map(Found::from).collect()
    }

    /// `fields` are the probe's.
    pub fn probed_sender(
        &mut self,
        memory: &dyn Memory,
        fields: &[u32; XF_PROBE_FIELD_COUNT as usize],
        (query, finding): (&Query, &ProbeFinding),
    ) -> Found {
        self.lookups.resize_with(self.lookups.len().max(1), xf_lookup::default);
        self.lookups[0].flow = query.into();
        let guest = xf_guest { max_steps: steps_for_lookup(memory), ..self.guest(&memory) };
        let lookup = self.lookups.as_mut_ptr();
        // SAFETY: everything pointed at outlives the call.
        unsafe { xf_find_probed_sender(&raw const guest, fields.as_ptr(), finding, lookup) };
        Found::from(&self.lookups[0])
    }

    /// The address of the process that was last found to hold a socket.
    pub fn last_holder(&self) -> Option<GuestVirt> {
        Some(GuestVirt(self.memo.recent_senders[0])).filter(|process| process.0 != 0)
    }

    pub fn profile_fits(&mut self, memory: &dyn Memory) -> bool {
        // SAFETY: everything pointed at outlives the call.
        retry(|| (unsafe { xf_check_profile(&self.guest(&memory)) }, ())).is_ok()
    }

    pub fn cgroups(&mut self, memory: &dyn Memory) -> Cgroups {
        // SAFETY: everything pointed at outlives the call.
        match unsafe { xf_cgroups_in_use(&self.guest(&memory)) } {
            XF_NO_CGROUPS => Cgroups::None,
            XF_CGROUPS_1 => Cgroups::Version1,
            XF_CGROUPS_2 => Cgroups::Version2,
            _ => Cgroups::Unknown,
        }
    }

    /// Oldest first.
    pub fn processes(&mut self, memory: &dyn Memory) -> Result<Vec<Task>, Error> {
        self.list(memory, xf_list_processes)
    }

    /// Each socket that a process holds, with the holder that a lookup would name.
    pub fn sockets(&mut self, memory: &dyn Memory) -> Result<Vec<Socket>, Error> {
        let mut sockets: Vec<Socket> = Vec::new();
        let mut positions = HashMap::new();
        for socket in self.list::<_, Socket>(memory, xf_list_sockets)? {
            let position = *positions.entry(socket.inode).or_insert(sockets.len());
            match sockets.get_mut(position) {
                Some(earlier) if earlier.holder.pid == 1 => *earlier = socket,
                Some(_) => {}
                None => sockets.push(socket),
            }
        }
        Ok(sockets)
    }

    fn list<C, T: for<'a> From<&'a C>>(
        &mut self,
        memory: &dyn Memory,
        list: Lister<C>,
    ) -> Result<Vec<T>, Error> {
        unsafe extern "C" fn report<C, T: for<'a> From<&'a C>>(items: *mut c_void, item: *const C) {
            // SAFETY: `items` is the vector passed below, and `item` is valid during the call.
            unsafe { (*items.cast::<Vec<T>>()).push((&*item).into()) };
        }
        retry(|| {
            let mut items = Vec::new();
            // SAFETY: everything pointed at outlives the call.
            let status = unsafe {
                list(&self.guest(&memory), Some(report::<C, T>), (&raw mut items).cast())
            };
            (status, items)
        })
    }

    /// `None` if there is no such process.
    pub fn process(&mut self, memory: &dyn Memory, pid: u32) -> Result<Option<Found>, Error> {
        retry(|| {
            let mut found = xf_lookup::default();
            // SAFETY: everything pointed at outlives the call.
            let status = unsafe { xf_find_process(&self.guest(&memory), pid, &raw mut found) };
            (status, (status == XF_OK).then(|| Found::from(&found)))
        })
    }

    pub fn details(
        &mut self,
        memory: &dyn Memory,
        (pid, start_ns): (u32, u64),
        with_command_line: bool,
    ) -> Result<Details, Error> {
        let task = xf_task { pid, start_ns, ..xf_task::default() };
        let found = retry(|| {
            let mut found = xf_details::default();
            // SAFETY: everything pointed at outlives the call.
            let status = unsafe {
                xf_process_details(
                    &self.guest(&memory),
                    &raw const task,
                    with_command_line,
                    &raw mut found,
                )
            };
            (status, found)
        })?;
        let arguments = &as_bytes(&found.command_line)[..found.command_line_size as usize];
        let arguments = arguments.strip_suffix(&[0]).unwrap_or(arguments);
        Ok(Details {
            youngest_start_ns: found.youngest_start_ns,
            command_line: (!arguments.is_empty())
                .then(|| arguments.split(|byte| *byte == 0).map(printable).collect()),
        })
    }
}

fn steps_for_lookup(memory: &dyn Memory) -> u64 {
    if memory.windows().is_empty() { MAX_SLOW_STEPS } else { MAX_STEPS }
}

type Lister<C> = unsafe extern "C" fn(
    *const xf_guest,
    Option<unsafe extern "C" fn(*mut c_void, *const C)>,
    *mut c_void,
) -> xf_status;

fn retry<T>(mut attempt: impl FnMut() -> (xf_status, T)) -> Result<T, Error> {
    for _ in 0..LISTING_TRIES {
        match attempt() {
            (XF_OK | XF_NO_SUCH_PROCESS, result) => return Ok(result),
            (XF_TOO_MANY_STEPS, _) => return Err(Error::TooManySteps),
            _ => {}
        }
    }
    Err(Error::Torn)
}
