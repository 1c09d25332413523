//! Takes lines to the VMs that they name.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use xfilter_detectors::LogLine;
use xfilter_jail::Failure;
use xfilter_rules::{Target, VmRef};

use crate::agent::Host;
use crate::config::Jail;
use crate::worker::{Handle, Reply};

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
    tip: LogLine,
    vm: Option<String>,
    since: Duration,
}

#[derive(Default)]
pub struct Tips {
    waiting: Vec<Waiting>,
    delivered: Duration,
    /// The names of the VMs that have used each address.
    users: HashMap<IpAddr, Vec<String>>,
    listed: Duration,
    /// By VM. One that is still busy with its last lines gets no more.
    receipts: HashMap<String, Reply<()>>,
}

impl Tips {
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
            let tip = LogLine {
                jail,
                maxretry,
                findtime,
                address,
                port,
                target,
                is_address_shared: false,
            };
            self.waiting.push(Waiting { tip, vm, since: now });
        }
        is_taken
    }

    pub fn deliver(&mut self, host: &Host, now: Duration) {
        if self.waiting.is_empty() || now < self.delivered + DELIVER_EVERY {
            return;
        }
        self.delivered = now;
        let handles = host.handles();
        if now >= self.listed + LIST_EVERY {
            self.list_users(&handles);
            self.listed = now;
        }
        self.receipts.retain(|_, receipt| receipt.is_pending());
        let give_up =
            |tip: &LogLine| host.shared.jails.counts(&tip.jail).undelivered.fetch_add(1, Relaxed);
        let mut by_vm: HashMap<String, Vec<LogLine>> = HashMap::new();
        for Waiting { tip, vm, since } in std::mem::take(&mut self.waiting) {
            let named = vm.as_deref().and_then(VmRef::parse).and_then(|it| host.named(&it));
            let named = named.map(|handle| vec![handle.vm.id.name.clone()]);
            let by_address = || self.users.get(&tip.address?).filter(|_| vm.is_none());
            let Some(names) = named.as_ref().or_else(by_address) else {
                let may_wait = now < since + AWAIT_ADDRESS && self.waiting.len() < MAX_UNCLAIMED;
                if vm.is_none() && may_wait {
                    self.waiting.push(Waiting { tip, vm, since });
                } else {
                    give_up(&tip);
                }
                continue;
            };
            for name in names {
                let tips = by_vm.entry(name.clone()).or_default();
                if tips.len() < MAX_PER_VM && !self.receipts.contains_key(name) {
                    tips.push(LogLine { is_address_shared: names.len() > 1, ..tip.clone() });
                } else {
                    give_up(&tip);
                }
            }
        }
        for handle in handles {
            let own = by_vm.remove_entry(&handle.vm.id.name).filter(|(_, tips)| !tips.is_empty());
            if let Some((name, tips)) = own {
                self.receipts.insert(
                    name,
                    handle.ask(move |it| {
                        it.take_tips(&tips);
                        Ok(())
                    }),
                );
            }
        }
    }

    fn list_users(&mut self, handles: &[Arc<Handle>]) {
        self.users.clear();
        for vm in handles.iter().map(|handle| &handle.vm) {
            for address in vm.addresses.used() {
                let names = self.users.entry(address).or_default();
                if names.last() != Some(&vm.id.name) {
                    names.push(vm.id.name.clone());
                }
            }
        }
    }
}
