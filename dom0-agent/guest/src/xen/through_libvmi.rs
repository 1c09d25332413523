//! LibVMI's Xen driver lifts a domain's memory limit when it opens it, and sets a wrong one when it
//! closes it. If it fails to open one, it may do that to dom0. So it opens each domain only once,
//! and the limits are put back at once.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use uuid::Uuid;

use super::{Xen, failure};
use crate::Error;
use crate::libvmi::Instance;

impl Xen {
    pub(super) fn libvmi_instance(&self, domain: u16, uuid: Uuid) -> Result<Arc<Instance>, Error> {
        static OPEN: Mutex<BTreeMap<(u16, Uuid), Arc<Instance>>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock();
        if let Some(instance) = open.get(&(domain, uuid)) {
            return Ok(Arc::clone(instance));
        }
        let unused = open.iter().filter(|(_, instance)| Arc::strong_count(instance) == 1);
        for old @ (number, uuid) in unused.map(|(key, _)| *key).collect::<Vec<_>>() {
            if self.summary(number.into())?.is_none_or(|summary| summary.uuid != uuid) {
                self.keeping_limits(number, || drop(open.remove(&old)))?;
            }
        }
        let mut opened = None;
        let kept = self.keeping_limits(domain, || opened = Some(Instance::of_xen(domain)));
        let instance =
            opened.transpose()?.inspect(|it| drop(open.insert((domain, uuid), Arc::clone(it))));
        kept.and(instance.ok_or(Error::NotRunning))
    }

    fn keeping_limits(&self, domain: u16, action: impl FnOnce()) -> Result<(), Error> {
        let limit = |number| Ok::<_, Error>(self.info(number)?.map(|info| info.max_memory_kib));
        let before = [(domain, limit(domain)?), (0, limit(0)?)];
        action();
        for (number, before) in before {
            if let (Some(before), Some(after)) = (before, limit(number)?)
                && before != after
                // SAFETY: the handle is open.
                && unsafe { (self.api.xc_domain_setmaxmem)(self.control, number.into(), before) } < 0
            {
                return Err(failure("restore the memory limit that LibVMI has changed"));
            }
        }
        Ok(())
    }
}
