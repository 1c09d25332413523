//! The `[brake]` table.

use std::time::Duration;

use serde::Deserialize;
use xfilter_model::BrakeSettings;

use crate::values::{Span, Within};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Brake {
    vms: Within<0, 100_000>,
    within: Span,
    hold: Span,
}

impl Default for Brake {
    fn default() -> Self {
        Self {
            vms: Within(5),
            within: Span(Duration::from_secs(60)),
            hold: Span(Duration::from_secs(600)),
        }
    }
}

impl Brake {
    pub fn settings(&self) -> BrakeSettings {
        let vms = Some(self.vms.0 as usize).filter(|vms| *vms != 0);
        BrakeSettings { vms, within: self.within.0, hold: self.hold.0 }
    }
}
