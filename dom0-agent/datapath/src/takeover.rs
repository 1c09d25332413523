//! Takes over the maps that an earlier agent has pinned.

use std::fs;
use std::path::Path;

use bytemuck::pod_read_unaligned;
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType, Object, OpenObject};

use crate::flow_table::FlowTable;
use crate::shared::xf_flow;
use crate::{Doing, Error};

pub(crate) const PINNED: &str = "xf_";
/// The first release kept flows in a hash map. Their entries were the start of today's.
const HASHED_FLOWS: &str = "xf_flows";
const BATCH: u32 = 1024;

/// Pins the maps in `folder`, where those that are there already are used as they are. Returns those
/// that differ in type, size or flags, for [`refill`], and the one for [`carry_flows`].
pub(crate) fn pin(object: &mut OpenObject, folder: &Path) -> Result<Vec<MapHandle>, Error> {
    fs::create_dir_all(folder).doing("create the guest's folder of BPF pins")?;
    let (mut kept, mut replaced) = (Vec::new(), Vec::new());
    for mut map in
        object.maps_mut().filter(|it| it.name().as_encoded_bytes().starts_with(PINNED.as_bytes()))
    {
        let path = folder.join(map.name());
        map.set_pin_path(&path).doing("pin a BPF map")?;
        match path.exists().then(|| MapHandle::from_pinned_path(&path)) {
            Some(Ok(old))
                if shape_of(&old) != Some((map.map_type(), map.max_entries(), map.map_flags())) =>
            {
                replaced.push(old);
            }
            _ => kept.push(path),
        }
    }
    let flows = folder.join(HASHED_FLOWS);
    replaced.extend(flows.exists().then(|| MapHandle::from_pinned_path(flows).ok()).flatten());
    // The programs that are running hold on to theirs.
    let pins = fs::read_dir(folder).doing("list BPF pins")?.flatten();
    pins.filter(|pin| pin.file_name().as_encoded_bytes().starts_with(PINNED.as_bytes()))
        .filter(|pin| !kept.contains(&pin.path()))
        .try_for_each(|pin| fs::remove_file(pin.path()))
        .doing("remove BPF pins")?;
    Ok(replaced)
}

fn shape_of(map: &MapHandle) -> Option<(MapType, u32, u32)> {
    Some((map.map_type(), map.max_entries(), map.info().ok()?.info.map_flags))
}

pub(crate) fn carry_flows(replaced: &[MapHandle], table: &FlowTable) -> Result<(), Error> {
    for old in replaced.iter().filter(|map| map.name() == HASHED_FLOWS) {
        let entries = old.lookup_batch(BATCH, MapFlags::ANY, MapFlags::ANY);
        for (key, mut value) in entries.doing("read an earlier agent's flows")? {
            value.resize(size_of::<xf_flow>(), 0);
            table.put(&pod_read_unaligned(&key), pod_read_unaligned(&value));
        }
    }
    Ok(())
}

/// Copies the entries of replaced maps into their successors, as far as those have room.
pub(crate) fn refill(object: &Object, replaced: &[MapHandle]) -> Result<(), Error> {
    for old in replaced {
        let Some(new) = object.maps().find(|map| map.name() == old.name()) else { continue };
        let entries = old.lookup_batch(BATCH, MapFlags::ANY, MapFlags::ANY);
        for (key, value) in entries.doing("read an earlier agent's BPF map")? {
            let _ = new.update(&key, &value, MapFlags::ANY);
        }
    }
    Ok(())
}
