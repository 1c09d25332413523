//! What QEMU tells about its machine.

use std::path::Path;
use std::sync::Arc;

use serde_json::json;
use uuid::Uuid;
use xfilter_inspector::{GuestPhys, Paging};

use crate::Error;
use crate::hardware::{Hardware, Ram, Reader, paging};
use crate::libvmi::LibVmiRam;
use crate::monitor::Monitor;
use crate::qemu_ram::{Bank, QemuRam};
use crate::qmp::Qmp;

const MAX_BANKS: usize = 1024;
const EFER_LONG_MODE: u64 = 1 << 10;

pub struct Qemu {
    monitor: Box<dyn Monitor>,
    pid: i32,
}

impl Qemu {
    pub fn new(monitor: Box<dyn Monitor>, pid: i32) -> Self {
        Self { monitor, pid }
    }

    pub fn connect(qmp: &Path) -> Result<Self, Error> {
        Qmp::find(qmp).map(|qmp| Self { pid: qmp.pid, monitor: Box::new(qmp) })
    }

    pub fn uuid(&mut self) -> Result<Option<Uuid>, Error> {
        let reply = self.monitor.execute("query-uuid", &json!({}))?;
        Ok(reply["UUID"]
            .as_str()
            .and_then(|text| Uuid::try_parse(text).ok())
            .filter(|uuid| !uuid.is_nil()))
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }
}

impl Hardware for Qemu {
    /// Until a migration is complete, RAM is a mix of old pages and none. After a switch to post-copy
    /// the guest runs before that, and touching a page that is missing could put zeroes in its place.
    fn require_settled(&mut self) -> Result<(), Error> {
        let mut status = |command| {
            let reply = self.monitor.execute(command, &json!({}))?;
            Ok::<_, Error>(reply["status"].as_str().unwrap_or_default().to_owned())
        };
        // In this order, so that the switch cannot fall between the two.
        let (guest, migration) = (status("query-status")?, status("query-migrate")?);
        let is_postcopy = migration.starts_with("postcopy");
        match guest.as_str() {
            "postmigrate" => Err(Error::Departed),
            "finish-migrate" if is_postcopy => Err(Error::Departed),
            _ if guest == "inmigrate" || is_postcopy => Err(Error::Arriving),
            _ => Ok(()),
        }
    }

    fn ram(&mut self, reader: Reader) -> Result<Arc<dyn Ram>, Error> {
        self.require_settled()?;
        let ranges = ram_ranges(&self.monitor.human("info mtree -f")?);
        if ranges.is_empty() || ranges.len() > MAX_BANKS {
            return Err(Error::Monitor(format!(
                "the memory map has {} ranges of RAM",
                ranges.len()
            )));
        }
        let mut banks = Vec::new();
        for (start, size) in ranges {
            let reply = self.monitor.human(&format!("gpa2hva {:#x}", start.0))?;
            // Firmware may have unmapped the range meanwhile.
            if let Some(host_address) =
                reply.rsplit_once(" is 0x").and_then(|(_, address)| hex(address))
            {
                banks.push(Bank { start, size, host_address, file: None });
            }
        }
        let ram = QemuRam::open(self.pid, banks).map_err(Error::Unreadable)?;
        Ok(match reader {
            Reader::LibVmi => Arc::new(LibVmiRam::of_qemu(ram)?),
            _ => Arc::new(ram.mapped()),
        })
    }

    fn page_tables(&mut self) -> Result<Vec<Paging>, Error> {
        Ok(page_tables(&self.monitor.human("info registers -a")?))
    }
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.split_whitespace().next()?, 16).ok()
}

fn ram_ranges(mtree: &str) -> Vec<(GuestPhys, u64)> {
    let view =
        mtree.split("FlatView #").find(|view| view.contains("AS \"memory\",")).unwrap_or_default();
    let range = |line: &str| {
        let (first, last) = line.split_once('-').filter(|_| line.contains(", ram): "))?;
        let first = hex(first)?;
        Some((GuestPhys(first), hex(last)?.checked_sub(first)?.checked_add(1)?))
    };
    view.lines().filter_map(range).collect()
}

fn page_tables(registers: &str) -> Vec<Paging> {
    let of_cpu = |cpu: &str| {
        let register = |name| hex(cpu.split_once(name)?.1);
        let is_64_bit = register("EFER=")? & EFER_LONG_MODE != 0;
        paging(register("CR0=")?, register("CR3=")?, register("CR4=")?).filter(|_| is_64_bit)
    };
    registers.split("CPU#").filter_map(of_cpu).collect()
}
