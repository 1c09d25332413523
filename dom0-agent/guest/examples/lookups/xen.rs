//! The ways in which dom0 can find a sender.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use xfilter_guest::xen::Xen;
use xfilter_guest::{Guest, Reader, Sources, recognise};
use xfilter_inspector::{Copier, Found, GuestVirt, Method, Query, Who};

use crate::{Result, connected};

const ROUNDS: usize = 7;
const ROUND: Duration = Duration::from_millis(200);
const BATCH: usize = 32;

pub fn open(name: &str, reader: Reader) -> Result<Guest> {
    let xen = Xen::connect()?;
    let domain = xen.find(name, &xen.summaries()?)?.ok_or("there is no such domain")?;
    let mut machine = xen.machine(domain.number.unwrap_or(0), domain.uuid)?;
    Ok(recognise(&mut machine, &Sources { reader, ..Sources::default() })?)
}

#[derive(Clone, Copy, Debug)]
enum Way {
    Hypervisor,
    Copied,
    Cached,
    /// Each page is mapped once for a batch.
    Uncached,
}

struct Ways {
    patched: Guest,
    cached: Guest,
    uncached: Guest,
    copier: Copier,
}

impl Ways {
    /// With how many of them the hypervisor found.
    fn senders(&mut self, way: Way, method: Method<'_>, queries: &[Query]) -> (Vec<Found>, usize) {
        match way {
            Way::Hypervisor => self.patched.senders(method, queries),
            Way::Copied => {
                let fetch =
                    |addresses: &[GuestVirt]| Ok::<_, Infallible>(self.patched.copy(addresses));
                let Ok(found) = self.copier.senders(fetch, method, queries);
                (found, 0)
            }
            Way::Cached => self.cached.senders(method, queries),
            Way::Uncached => {
                let found = self.uncached.senders(method, queries);
                self.uncached.shed();
                found
            }
        }
    }
}

/// Goes round the sender's sockets. The cases take turns, so that they all see the same noise.
pub fn compare(name: &str, sender: u32) -> Result<Value> {
    let (mut patched, own) = (open(name, Reader::Fastest)?, || open(name, Reader::Own));
    if let Some(cause) = patched.why_not_in_xen() {
        return Err(cause.into());
    }
    let sockets = connected(&mut patched)?.into_iter();
    let queries: Vec<_> =
        sockets.filter(|(it, _)| it.holder.pid == sender).map(|(_, query)| query).collect();
    let copier = Copier::new(*patched.placed());
    let mut ways = Ways { patched, cached: own()?, uncached: own()?, copier };
    for way in [Way::Hypervisor, Way::Copied, Way::Cached, Way::Uncached] {
        ways.senders(way, Method::Tables, &queries);
    }
    ways.senders(Way::Cached, Method::Traversal(None), &queries[..1]);

    let mut cases = Vec::new();
    for (label, method) in [("tables", Method::Tables), ("traversal", Method::Traversal(None))] {
        for way in [Way::Hypervisor, Way::Copied, Way::Cached, Way::Uncached] {
            cases.extend([1, BATCH].map(|size| (label, method, way, size, Vec::new(), 0, 0)));
        }
    }
    let mut next = queries.iter().copied().cycle();
    for _ in 0..ROUNDS {
        for (_, method, way, size, times, total, in_xen) in &mut cases {
            let (start, before) = (Instant::now(), *total);
            while start.elapsed() < ROUND {
                let batch: Vec<_> = next.by_ref().take(*size).collect();
                let (found, by_xen) = ways.senders(*way, *method, &batch);
                let is_right =
                    |it: &Found| matches!(&it.who, Who::Process { task, .. } if task.pid == sender);
                assert!(found.iter().all(is_right), "{way:?} names another: {found:?}");
                (*total, *in_xen) = (*total + found.len(), *in_xen + by_xen);
            }
            times.push(start.elapsed().as_secs_f64() * 1e6 / (*total - before) as f64);
        }
    }
    let row = |(label, _, way, size, times, total, in_xen): (_, _, Way, _, _, usize, usize)| {
        let (way, in_xen) = (format!("{way:?}").to_lowercase(), in_xen as f64 / total as f64);
        json!({"method": label, "way": way, "batch": size, "microseconds": times, "in_xen": in_xen})
    };
    Ok(cases.into_iter().map(row).collect())
}
