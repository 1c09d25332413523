//! A QEMU that no toolstack manages. An operator names its monitor and its tap.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use uuid::Uuid;
use xfilter_guest::{Error, Hardware, Qemu};
use xfilter_model::{DomainReport, Machine, Refusal};

use crate::{Process, Reached, Toolstack, ifindex_of};

pub struct BareQemu {
    pub qmp: PathBuf,
    pub tap: String,
}

fn taps_of(qemu: &Qemu) -> Result<Vec<String>, Error> {
    Process(qemu.pid()).taps().map_err(Error::Unreadable)
}

impl BareQemu {
    /// Returns its UUID, if it has one, and the index of its tap. `name` is for messages.
    pub fn identify(&self, name: &str) -> Result<(Option<Uuid>, u32)> {
        let Self { qmp, tap } = self;
        if !qmp.is_absolute() {
            bail!(Refusal::Invalid(format!(
                "{name}: give the monitor's socket as an absolute path, not {qmp:?}"
            )));
        }
        let (uuid, taps) = Qemu::connect(qmp)
            .and_then(|mut qemu| Ok((qemu.uuid()?, taps_of(&qemu)?)))
            .context(name.to_owned())?;
        // Filtering any other interface would blame this guest for its traffic, or cut the host off.
        if !taps.contains(tap) {
            bail!(Refusal::Invalid(format!(
                "{name}: {tap:?} is not a tap of that QEMU, which has {taps:?}"
            )));
        }
        Ok((uuid, ifindex_of(tap).map_err(anyhow::Error::msg).context(name.to_owned())?))
    }
}

impl Toolstack for BareQemu {
    fn machine(&self) -> Machine {
        Machine::Qemu { qmp: self.qmp.clone(), tap: self.tap.clone() }
    }

    fn name(&self) -> String {
        format!("the QEMU at {:?}", self.qmp)
    }

    fn fixed_tap(&self) -> Option<&str> {
        Some(&self.tap)
    }

    fn reach(&self, _: Uuid, _: Option<&DomainReport>) -> Reached {
        let reach = || {
            let qemu = Qemu::connect(&self.qmp)?;
            ensure!(
                taps_of(&qemu)?.contains(&self.tap),
                "{} does not hold {}",
                self.name(),
                self.tap
            );
            Ok(Box::new(qemu) as Box<dyn Hardware>)
        };
        let hardware = reach();
        Reached { tap: ifindex_of(&self.tap).ok().filter(|_| hardware.is_ok()), hardware }
    }
}
