//! Finds the ports on which Open vSwitch is meant to keep a rate limit.
//!
//! It cannot set one where there is a clsact qdisc, and says so only in its own log.

use std::process::{Command, Stdio};
use std::time::Duration;

use crate::Vms;

const CHECK_EVERY: Duration = Duration::from_secs(5);

fn limited_ports() -> Option<Vec<String>> {
    let mut names = Vec::new();
    for condition in ["ingress_policing_rate>0", "ingress_policing_kpkts_rate>0"] {
        let output = Command::new("ovs-vsctl")
            .args(["--timeout=5", "--bare", "--columns=name", "find", "Interface", condition])
            .stdin(Stdio::null())
            .output()
            .ok()?;
        names.extend(String::from_utf8_lossy(&output.stdout).split_whitespace().map(str::to_owned));
    }
    Some(names)
}

pub fn follow(vms: &Vms) {
    loop {
        std::thread::sleep(CHECK_EVERY);
        let handles = vms.handles();
        let Some(limited) = (!handles.is_empty()).then(limited_ports).flatten() else {
            continue;
        };
        for handle in handles {
            let limited = limited.clone();
            handle.ask(move |worker| {
                worker.make_way_for_limits(&limited);
                Ok(())
            });
        }
    }
}
