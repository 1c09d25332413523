//! Checks whatever runs this host's VMs.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use xfilter_api::shapes::{Host, Toolstack as Followed};
use xfilter_config::{Config, DEFAULT_PATH};
use xfilter_guest::xen::Xen;
use xfilter_model::Machine;
use xfilter_toolstack::libvirt::Connection;
use xfilter_toolstack::libvirt::daemon::{Daemon, HOOK as LIBVIRT_HOOK};
use xfilter_toolstack::{choice_for, installed};

use super::{Checks, Status};

const XEN_HOOK: &str = "/etc/xen/scripts/vif-post.d/xfilter.hook";
/// Where the policy has this switch and it is off, libvirt may not run a hook, and fails the domain.
const SELINUX_SWITCH: &str = "/sys/fs/selinux/booleans/virt_hooks_unconfined";
const WITHOUT_HOOK: &str =
    "a domain is filtered as its QEMU starts, and one that is restored may send first";

impl Checks {
    pub(super) fn toolstacks(&mut self, config: &Config, host: Option<&Host>, has_vms: bool) {
        let installed = installed(config);
        let has_patterns =
            |machine: &Machine| choice_for(config, machine).is_some_and(|it| it.has_patterns());
        self.libvirt(config, host, installed.contains(&Machine::Libvirt));
        self.xen(config, host);
        for (machine, followed, fix) in [
            (Machine::Proxmox, host.map(|it| &it.proxmox), "systemctl start pve-cluster"),
            (Machine::Incus, host.map(|it| &it.incus), "systemctl start incus"),
        ] {
            match followed.and_then(Option::as_ref) {
                Some(Followed { problem }) => {
                    self.require(
                        machine.as_ref(),
                        problem.as_ref().map_or(Ok("its VMs are followed"), Err),
                        fix,
                    );
                }
                None if installed.contains(&machine) => {
                    self.ok(machine.as_ref(), "it is installed")
                }
                None => {}
            }
        }
        let path = host.map_or(Path::new(DEFAULT_PATH), |host| &host.config);
        for machine in installed.iter().filter(|it| !has_vms && !has_patterns(it)) {
            let table = machine.as_ref();
            let fix = format!(
                "to observe them all, have the first two lines in {path:?}, and run the third:\n\
                 [{table}]\nprotect = [\"*\"]\nxfilter config reload"
            );
            self.flag(Status::Warning, table, "none of its VMs is protected", &fix);
        }
    }

    fn libvirt(&mut self, config: &Config, host: Option<&Host>, is_installed: bool) {
        let in_use = host.and_then(|host| host.libvirt.as_ref());
        if in_use.is_none() && !config.libvirt.domains.has_patterns() {
            if is_installed {
                self.libvirts_selinux();
            }
            return self
                .ok("libvirt", "not in use: no domain is protected, and libvirt.protect is empty");
        }
        let reached = match in_use {
            Some(libvirt) => libvirt.problem.clone().map_or_else(|| Ok(libvirt.uri.clone()), Err),
            None => Connection::connect(&config.libvirt.uri)
                .map(|_| config.libvirt.uri.clone())
                .map_err(|error| error.to_string()),
        };
        self.require("libvirt", reached, "systemctl start libvirtd");
        match Daemon::find().filter(Daemon::is_in_container) {
            Some(daemon) => self.libvirts_container(&daemon),
            None if self.libvirts_selinux() => {}
            None => self.hook("libvirt hook", LIBVIRT_HOOK, ", then systemctl reload libvirtd"),
        }
    }

    fn libvirts_container(&mut self, daemon: &Daemon) {
        const CHECK: &str = "libvirt's container";
        if daemon.shares_our_pids() {
            self.ok(CHECK, format!("it runs no hook of this host's; {WITHOUT_HOOK}"));
        } else {
            let fix = "run it in the host's pid namespace (--pid=host), as Kolla does";
            self.flag(
                Status::Problem,
                CHECK,
                "it has pids of its own, so no guest can be read",
                fix,
            );
        }
    }

    /// Returns whether it forbids hooks.
    fn libvirts_selinux(&mut self) -> bool {
        let forbids = fs::read_to_string(SELINUX_SWITCH).is_ok_and(|it| it.starts_with('0'));
        if forbids && Path::new(LIBVIRT_HOOK).exists() {
            let fix = format!("setsebool -P virt_hooks_unconfined on; or remove {LIBVIRT_HOOK}");
            self.flag(
                Status::Problem,
                "libvirt hook",
                "SELinux forbids it, so no domain can start",
                &fix,
            );
        } else if forbids {
            let fix = "setsebool -P virt_hooks_unconfined on, make install, and systemctl reload virtqemud";
            self.flag(
                Status::Warning,
                "libvirt hook",
                format!("SELinux forbids it; {WITHOUT_HOOK}"),
                fix,
            );
        }
        forbids
    }

    fn xen(&mut self, config: &Config, host: Option<&Host>) {
        if !Xen::is_here() && !config.xen.has_patterns() {
            return;
        }
        let reached = match host.and_then(|host| host.xen.as_ref()?.problem.clone()) {
            Some(problem) => Err(problem),
            None => Xen::connect()
                .map(|_| "libxl and xenstore answer")
                .map_err(|error| error.to_string()),
        };
        self.require("xen", reached, "systemctl start xen, then systemctl restart xfilter");
        self.hook("xen hook", XEN_HOOK, "");
        for script in Xen::connect().and_then(Xen::vif_scripts).unwrap_or_default() {
            if fs::read_to_string(&script).is_ok_and(|text| !text.contains("call_hooks")) {
                let finding =
                    format!("{script:?} runs no hook, so a domain can send before it is filtered");
                self.flag(
                    Status::Warning,
                    "xen hook",
                    finding,
                    "add the line: call_hooks vif post",
                );
            }
        }
    }

    fn hook(&mut self, check: &str, path: &str, next_step: &str) {
        let found = match fs::metadata(path) {
            Ok(hook) if hook.permissions().mode() & 0o100 != 0 => Ok(path),
            _ => Err(format!("without {path}, a domain can send before it is filtered")),
        };
        self.require(check, found, &format!("install the package or run make install{next_step}"));
    }
}
