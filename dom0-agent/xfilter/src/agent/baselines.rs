//! Each VM's learnt histograms, in a file of its own.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use xfilter_detectors::Baselines;
use xfilter_rules::VmId;

use super::{Host, Vm};
use crate::paths;
use crate::worker::Worker;

const FORMAT: u32 = 1;
/// Held from taking a VM's baselines until they are on disk, so that none is written after its erasure.
static WRITING: Mutex<()> = Mutex::new(());

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    fields: T,
}

/// As the VM's thread last left them.
#[derive(Default)]
pub struct Learnt {
    pub all: Baselines,
    is_unsaved: bool,
}

impl Learnt {
    pub fn set(&mut self, baselines: &Baselines) {
        if self.all != *baselines {
            *self = Self { all: baselines.clone(), is_unsaved: true };
        }
    }

    /// A file that cannot be read is moved aside, and learning starts over.
    pub(super) fn load(vm: &VmId) -> Result<Self> {
        let path = path_of(vm);
        let all = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Baselines::new()),
            bytes => bytes.map_err(Into::into).and_then(|bytes| parse(&bytes)),
        };
        let all = all.inspect_err(|_| _ = fs::rename(&path, path.with_extension("unreadable")));
        let all =
            all.with_context(|| format!("cannot read {path:?}, so its baselines are learnt anew"))?;
        Ok(Self { all, is_unsaved: false })
    }
}

fn parse(bytes: &[u8]) -> Result<Baselines> {
    let Stored { format, fields }: Stored<serde_json::Value> = serde_json::from_slice(bytes)?;
    ensure!(format == FORMAT, "it has format {format}, and this xFilter reads {FORMAT}");
    Ok(serde_json::from_value(fields)?)
}

fn path_of(vm: &VmId) -> PathBuf {
    paths::baselines().join(format!("{}.json", vm.reference()))
}

impl Vm {
    pub(super) fn store_baselines(&self) -> Result<()> {
        let _writing = WRITING.lock();
        let fields = match &mut *self.baselines.lock() {
            Learnt { is_unsaved: false, .. } => return Ok(()),
            Learnt { all, is_unsaved } => {
                *is_unsaved = false;
                all.clone()
            }
        };
        let path = path_of(&self.id);
        let write = || {
            fs::create_dir_all(paths::baselines())?;
            let mut file = File::create(path.with_extension("new"))?;
            file.write_all(&serde_json::to_vec(&Stored { format: FORMAT, fields })?)?;
            file.sync_data()?;
            fs::rename(path.with_extension("new"), &path)
        };
        write().with_context(|| format!("cannot write {path:?}"))
    }
}

impl Host {
    /// Those of VMs that are not protected go when they are as old as any other record.
    pub(super) fn keep_baselines(&self, cutoff: Timestamp) -> Result<()> {
        let handles = self.handles();
        let in_use: Vec<_> = handles.iter().map(|handle| path_of(&handle.vm.id)).collect();
        for entry in fs::read_dir(paths::baselines()).into_iter().flatten().flatten() {
            let modified = Timestamp::try_from(entry.metadata()?.modified()?)?;
            if modified < cutoff && !in_use.contains(&entry.path()) {
                fs::remove_file(entry.path())?;
            }
        }
        handles.iter().try_for_each(|handle| handle.vm.store_baselines())
    }

    pub(super) fn forget_baselines(&self, vm: &VmId) -> Result<()> {
        if let Some(handle) = self.handle_where(|it| it.id.reference() == vm.reference()) {
            handle.call(Worker::forget_baselines)?;
        }
        let _writing = WRITING.lock();
        let files = ["json", "new", "unreadable"].map(|ending| path_of(vm).with_extension(ending));
        Ok(files.iter().filter(|file| file.exists()).try_for_each(fs::remove_file)?)
    }
}

#[test]
fn the_first_format_is_read() {
    let all = parse(include_bytes!("../../../../tests/fixtures/baselines-1.json")).unwrap();
    let reserved = &all[&xfilter_detectors::Field::TcpReserved];
    assert_eq!(
        (reserved.millis, reserved.counts.packets(), reserved.counts.changes),
        (3_600_000, 907, 2)
    );
    assert!(parse(br#"{"format": 2, "fields": 0}"#).unwrap_err().to_string().contains("format 2"));
}
