//! Takes lines to the VMs that they name.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use xfilter_detectors::LogLine;
use xfilter_rules::{Target, VmRef};

use crate::{Failure, Jail, Jails};

/// Whatever a log's rate, a VM's thread gets at most so many lines, so often. The rest are dropped.
const MAX_PER_VM: usize = 256;
const DELIVER_EVERY: Duration = Duration::from_millis(20);
const MAX_WAITING: usize = 16_384;
/// A VM's thread may take a tick to hear of its first packet.
const AWAIT_ADDRESS: Duration = Duration::from_millis(1500);
const MAX_UNCLAIMED: usize = 1024;
const LIST_EVERY: Duration = Duration::from_millis(250);
/// An older line cannot be matched with a flow.
const MAX_AGE: Duration = Duration::from_secs(2);

struct Waiting {
    line: LogLine,
    vm: Option<String>,
    since: Duration,
}

#[derive(Default)]
pub struct Delivery {
    waiting: Vec<Waiting>,
    delivered: Duration,
    /// The names of the VMs that have used each address.
    users: HashMap<IpAddr, Vec<String>>,
    listed: Duration,
    /// By VM. One that is still busy with its last lines gets no more.
    receipts: HashMap<String, Weak<()>>,
}

impl Delivery {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Returns whether it was taken.
    pub fn add(
        &mut self,
        jail: &Jail,
        destination: &Target,
        failure: Failure,
        (now, age): (Duration, Duration),
    ) -> bool {
        let Failure { address, vm, port, destination: ip, destination_port, proto } = failure;
        let target = Target {
            ip: ip.map(Into::into).or(destination.ip),
            port: destination_port.map(Into::into).or(destination.port),
            proto: proto.or(destination.proto),
        };
        let is_taken =
            self.waiting.len() < MAX_WAITING && age <= MAX_AGE && destination.covers(&target);
        if is_taken {
            let Jail { name, maxretry, findtime, .. } = jail;
            let (jail, maxretry, findtime) = (Arc::clone(name), *maxretry, *findtime);
            let line = LogLine {
                jail,
                maxretry,
                findtime,
                address,
                port,
                target,
                is_address_shared: false,
            };
            self.waiting.push(Waiting { line, vm, since: now });
        }
        is_taken
    }

    pub fn deliver(&mut self, jails: &Jails, now: Duration) {
        if self.waiting.is_empty() || now < self.delivered + DELIVER_EVERY {
            return;
        }
        self.delivered = now;

        if now >= self.listed + LIST_EVERY {
            self.list_users(jails);
            self.listed = now;
        }
        self.receipts.retain(|_, receipt| receipt.strong_count() > 0);
        let give_up = |line: &LogLine| jails.counts(&line.jail).undelivered.fetch_add(1, Relaxed);
        let mut by_vm: HashMap<String, Vec<LogLine>> = HashMap::new();
        for Waiting { line, vm, since } in std::mem::take(&mut self.waiting) {
            let named = vm.as_deref().and_then(VmRef::parse).and_then(|it| jails.vms.name_of(&it));
            let named = named.map(|name| vec![name]);
            let by_address = || self.users.get(&line.address?).filter(|_| vm.is_none());
            let Some(names) = named.as_ref().or_else(by_address) else {
                let may_wait = now < since + AWAIT_ADDRESS && self.waiting.len() < MAX_UNCLAIMED;
                if vm.is_none() && may_wait {
                    self.waiting.push(Waiting { line, vm, since });
                } else {
                    give_up(&line);
                }
                continue;
            };
            for name in names {
                let lines = by_vm.entry(name.clone()).or_default();
                if lines.len() < MAX_PER_VM && !self.receipts.contains_key(name) {
                    lines.push(LogLine { is_address_shared: names.len() > 1, ..line.clone() });
                } else {
                    give_up(&line);
                }
            }
        }
        for (name, lines) in by_vm.into_iter().filter(|(_, lines)| !lines.is_empty()) {
            let receipt = Arc::new(());
            self.receipts.insert(name.clone(), Arc::downgrade(&receipt));
            jails.vms.deliver(&name, lines, receipt);
        }
    }

    fn list_users(&mut self, jails: &Jails) {
        self.users.clear();
        for (name, addresses) in jails.vms.addresses() {
            for address in addresses.used() {
                let names = self.users.entry(address).or_default();
                if names.last() != Some(&name) {
                    names.push(name.clone());
                }
            }
        }
    }
}
