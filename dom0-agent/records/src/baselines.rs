//! Each VM's learnt histograms and usual destinations, in a file of its own.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use xfilter_config::paths;
use xfilter_detectors::{Acquaintance, Baseline, Baselines, Histogram};
use xfilter_rules::{Proto, VmId};

const FORMAT: u32 = 1;
/// Held from taking a VM's baselines until they are on disk, so that none is written after its erasure.
static WRITING: Mutex<()> = Mutex::new(());

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    fields: T,
    /// A protocol, an address, and the seconds since 1970 of its first answer and its last.
    #[serde(default)]
    usual: Vec<(u8, SocketAddr, i64, i64)>,
}

#[derive(Clone, Debug, Default)]
struct Habits {
    baselines: Baselines,
    usual: Vec<Acquaintance>,
}

/// A new field needs a default.
#[derive(Serialize, Deserialize)]
struct Stored {
    millis: u64,
    bins: Vec<u64>,
    changes: u64,
}

/// A VM's baselines as its thread last left them, with whether the disk lacks that.
#[derive(Default)]
pub struct Learnt(Mutex<(Habits, bool)>);

impl Learnt {
    /// A file that cannot be read is moved aside, and learning starts over.
    pub fn load(vm: &VmId) -> Result<Self> {
        let path = path_of(vm);
        let all = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Habits::default()),
            bytes => bytes.map_err(Into::into).and_then(|bytes| parse(&bytes)),
        };
        let all = all.inspect_err(|_| _ = fs::rename(&path, path.with_extension("unreadable")));
        let all =
            all.with_context(|| format!("cannot read {path:?}, so its baselines are learnt anew"))?;
        Ok(Self(Mutex::new((all, false))))
    }

    pub fn get(&self) -> Baselines {
        self.0.lock().0.baselines.clone()
    }

    pub fn set(&self, baselines: &Baselines) {
        let mut own = self.0.lock();
        if own.0.baselines != *baselines {
            (own.0.baselines, own.1) = (baselines.clone(), true);
        }
    }

    pub fn usual(&self) -> Vec<Acquaintance> {
        self.0.lock().0.usual.clone()
    }

    pub fn set_usual(&self, usual: Vec<Acquaintance>) {
        let mut own = self.0.lock();
        (own.0.usual, own.1) = (usual, true);
    }

    pub fn clear(&self) {
        *self.0.lock() = Default::default();
    }

    pub fn save(&self, vm: &VmId) -> Result<()> {
        let _writing = WRITING.lock();
        let all = match &mut *self.0.lock() {
            (_, false) => return Ok(()),
            (all, is_unsaved) => {
                *is_unsaved = false;
                all.clone()
            }
        };
        let stored = |Baseline { millis, counts: Histogram { bins, changes } }| Stored {
            millis,
            bins,
            changes,
        };
        let fields: BTreeMap<_, _> =
            all.baselines.into_iter().map(|(field, it)| (field.to_string(), stored(it))).collect();
        let row = |it: &Acquaintance| (it.proto.number(), it.address, it.first_secs, it.last_secs);
        let usual = all.usual.iter().map(row).collect();
        let path = path_of(vm);
        let write = || {
            fs::create_dir_all(paths::baselines())?;
            let mut file = File::create(path.with_extension("new"))?;
            file.write_all(&serde_json::to_vec(&Versioned { format: FORMAT, fields, usual })?)?;
            file.sync_data()?;
            fs::rename(path.with_extension("new"), &path)
        };
        write().with_context(|| format!("cannot write {path:?}"))
    }
}

fn parse(bytes: &[u8]) -> Result<Habits> {
    let Versioned { format, fields, usual }: Versioned<serde_json::Value> =
        serde_json::from_slice(bytes)?;
    ensure!(format == FORMAT, "it has format {format}, and this xFilter reads {FORMAT}");
    let read = |(name, Stored { millis, bins, changes }): (String, _)| {
        let field = name.parse().map_err(|cause| anyhow!("{name:?}: {cause}"))?;
        Ok((field, Baseline { millis, counts: Histogram { bins, changes } }))
    };
    let fields = serde_json::from_value::<BTreeMap<_, _>>(fields)?;
    let known = |(proto, address, first_secs, last_secs)| Acquaintance {
        proto: Proto::new(proto),
        address,
        first_secs,
        last_secs,
    };
    Ok(Habits {
        baselines: fields.into_iter().map(read).collect::<Result<_>>()?,
        usual: usual.into_iter().map(known).collect(),
    })
}

fn path_of(vm: &VmId) -> PathBuf {
    paths::baselines().join(format!("{}.json", vm.reference()))
}

/// Those of VMs that are not protected go when they are as old as any other record.
pub fn prune(cutoff: Timestamp, protected: &[VmId]) -> Result<()> {
    let in_use: Vec<_> = protected.iter().map(path_of).collect();
    for entry in fs::read_dir(paths::baselines()).into_iter().flatten().flatten() {
        let modified = Timestamp::try_from(entry.metadata()?.modified()?)?;
        if modified < cutoff && !in_use.contains(&entry.path()) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

pub fn forget(vm: &VmId) -> Result<()> {
    let _writing = WRITING.lock();
    let files = ["json", "new", "unreadable"].map(|ending| path_of(vm).with_extension(ending));
    Ok(files.iter().filter(|file| file.exists()).try_for_each(fs::remove_file)?)
}

#[test]
fn the_first_format_is_read() {
    let all = parse(include_bytes!("../../../tests/fixtures/baselines-1.json")).unwrap().baselines;
    let reserved = &all[&xfilter_model::Field::TcpReserved];
    assert_eq!(
        (reserved.millis, reserved.counts.packets(), reserved.counts.changes),
        (3_600_000, 907, 2)
    );
    assert!(parse(br#"{"format": 2, "fields": 0}"#).unwrap_err().to_string().contains("format 2"));
}
