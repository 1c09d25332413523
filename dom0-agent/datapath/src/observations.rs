//! The ring through which the programs report attempts and their outcomes.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use bytemuck::pod_read_unaligned;
use libbpf_rs::{MapHandle, RingBuffer, RingBufferBuilder};
use xfilter_detectors::{Happening, Observation};

use crate::shared::{XF_ANSWERED, XF_ATTEMPT, xf_observation};
use crate::{Doing, Error};

/// More than the ring holds: one call empties it, but a flood cannot keep the call going.
const MAX_PER_CALL: usize = 4096;

pub struct Observations {
    ring: RingBuffer<'static>,
    taken: Receiver<Observation>,
    map: MapHandle,
}

impl Observations {
    pub(crate) fn open(map: MapHandle) -> Result<Self, Error> {
        let (sender, taken) = channel();
        let on_record = move |record: &[u8]| {
            let record: xf_observation = pod_read_unaligned(record);
            let happening = match record.happening.try_into() {
                Ok(XF_ATTEMPT) => Happening::Attempt,
                Ok(XF_ANSWERED) => Happening::Answered,
                _ => Happening::Refused,
            };
            let time = Duration::from_nanos(record.time_ns);
            sender
                .send(Observation { time, flow: (&record.key).into(), happening })
                .map_or(-1, |()| 0)
        };
        let mut builder = RingBufferBuilder::new();
        builder.add(&map, on_record).doing("map the observation ring")?;
        let ring = builder.build().doing("map the observation ring")?;
        Ok(Self { ring, taken, map })
    }

    pub fn take(&self) -> impl Iterator<Item = Observation> {
        self.ring.consume_raw_n(MAX_PER_CALL);
        self.taken.try_iter()
    }
}

/// Becomes readable when the programs want the observations looked at.
impl AsFd for Observations {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.as_fd()
    }
}
