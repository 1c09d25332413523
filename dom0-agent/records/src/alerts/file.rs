//! The JSON-lines file of alerts, and its one predecessor, `FILE.1`.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::Deserialize;
use xfilter_rules::{VmId, VmRef};
use xfilter_state::beside;

use super::Alert;

const MAX_BYTES: u64 = 16 << 20;

/// As much of a line as says when it is to go.
#[derive(Deserialize)]
struct Line {
    time: Timestamp,
    vm: Option<String>,
    uuid: Option<String>,
    #[serde(default)]
    vms: Vec<String>,
}

impl Line {
    fn is_of(&self, vm: &VmId) -> bool {
        let mut names = self.vms.iter().chain(self.uuid.as_ref().or(self.vm.as_ref()));
        names.any(|name| VmRef::parse(name).is_some_and(|named| vm.is(&named)))
    }
}

/// A pipe, a device or a link is only written to.
fn size(path: &Path) -> Option<u64> {
    path.symlink_metadata().ok().filter(fs::Metadata::is_file).map(|file| file.len())
}

/// The file is opened for each alert, so that logrotate may move it.
pub(super) fn append(path: &Path, alert: &Alert) -> Result<()> {
    let append = || {
        let line = format!("{}\n", alert.json);
        if size(path).is_some_and(|size| size + line.len() as u64 > MAX_BYTES) {
            fs::rename(path, beside(path, ".1"))?;
        }
        let mut file = File::options().append(true).create(true).open(path)?;
        let whole = file.metadata()?.len();
        file.write_all(line.as_bytes()).inspect_err(|_| drop(file.set_len(whole)))
    };
    append().with_context(|| format!("cannot write alerts to {path:?}"))
}

fn age(path: &Path, now: Timestamp) -> Option<Duration> {
    size(path)?;
    let first = BufReader::new(File::open(path).ok()?.take(1 << 20)).lines().next()?.ok()?;
    let time = serde_json::from_str::<Line>(&first).ok()?.time;
    now.duration_since(time).try_into().ok()
}

/// Whole files go, so that whoever follows the file reads no line twice.
pub(super) fn prune(path: &Path, now: Timestamp, max_age: Duration) -> Result<()> {
    let (older, is_past) =
        (beside(path, ".1"), |path, limit| age(path, now).is_some_and(|a| a > limit));
    let prune = || {
        if is_past(path, max_age / 2) {
            fs::rename(path, &older)?;
        }
        if is_past(&older, max_age) { fs::remove_file(&older) } else { Ok(()) }
    };
    prune().with_context(|| format!("cannot drop old alerts from {path:?}"))
}

pub(super) fn forget(path: &Path, vm: &VmId) -> Result<()> {
    let rewrite = |path: &Path| -> io::Result<()> {
        let all = fs::read(path)?;
        let is_its = |line| serde_json::from_slice(line).is_ok_and(|line: Line| line.is_of(vm));
        let lines = all.split_inclusive(|byte| *byte == b'\n');
        let kept = lines.filter(|line| !is_its(line)).collect::<Vec<_>>().concat();
        if kept.len() == all.len() {
            return Ok(());
        }
        let (new, old) = (beside(path, ".new"), path.metadata()?);
        fs::write(&new, kept)
            .and_then(|()| fs::set_permissions(&new, old.permissions()))
            .and_then(|()| fs::rename(&new, path))
            .inspect_err(|_| drop(fs::remove_file(&new)))
    };
    let mut files =
        [path.into(), beside(path, ".1")].into_iter().filter(|path| size(path).is_some());
    files.try_for_each(|path| rewrite(&path).with_context(|| format!("cannot rewrite {path:?}")))
}

#[test]
fn the_files_stay_within_their_size_and_age() {
    let folder = tempfile::tempdir().unwrap();
    let (path, day) = (folder.path().join("alerts"), Duration::from_secs(86_400));
    let write = |days_ago: u32, padding: usize| {
        let (time, message) = (Timestamp::now() - day * days_ago, " ".repeat(padding));
        let json = serde_json::json!({"seq": 1, "time": time, "kind": "error", "message": message});
        append(&path, &Alert { time, id: String::new(), json: json.to_string() }).unwrap();
    };
    let present = || [&path, &beside(&path, ".1")].map(|path| size(path).is_some());
    write(6, 0);
    for (max_days, expected) in [(14, [true, false]), (10, [false, true]), (5, [false, false])] {
        prune(&path, Timestamp::now(), day * max_days).unwrap();
        assert_eq!(present(), expected, "{max_days} days");
    }
    (0..7).for_each(|_| write(0, 5 << 20));
    assert!(size(&path).unwrap() < 6 << 20 && size(&beside(&path, ".1")).unwrap() <= MAX_BYTES);
}
