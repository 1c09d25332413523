//! A guest that libvirt or Xen manages.

use uuid::Uuid;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum State {
    Stopped,
    /// QEMU is being started, or is loading the guest's memory.
    Starting,
    Running,
    Paused,
    /// Paused on its way to this host; under libvirt, also on its way out.
    Migrating,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub mac: String,
    /// The tap or vif, or why the interface has none.
    pub tap: Result<String, String>,
}

/// Tenants choose these names, so they are escaped for display.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OpenStack {
    pub instance: Option<String>,
    pub project: Option<String>,
    pub project_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Domain {
    /// As its toolstack has it, which may be any text.
    pub name: String,
    pub uuid: Uuid,
    /// It has a new one each time it is started or restored.
    pub number: Option<u32>,
    pub state: State,
    /// None while it is stopped.
    pub interfaces: Vec<Interface>,
    pub openstack: Option<OpenStack>,
}
