//! Copies the state folder while the agent runs, and puts such a copy back.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rusqlite::{Connection, OpenFlags};
use xfilter_config::paths;
use xfilter_records::history;
use xfilter_rulestore::{FLEET_DB_FORMAT, HOST_DB_FORMATS};
use xfilter_state::{ChangeCount, WAY_OUT, beside, count_of, format_of, inspect, is_whole};

use super::loss::{check_for_loss, folder_for_replaced, set_aside, vouch_for_stores};

fn databases() -> [PathBuf; 3] {
    [paths::host_db(), paths::fleet_db(), paths::history()]
}

fn folders() -> [PathBuf; 3] {
    [paths::journal(), paths::baselines(), paths::profiles().0]
}

fn within(folder: &Path, path: &Path) -> PathBuf {
    folder.join(path.file_name().unwrap_or_default())
}

/// The copy is of one moment, and needs no log beside it.
fn copy_database(from: &Path, to: &Path) -> Result<()> {
    let db = Connection::open_with_flags(from, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    ensure!(is_whole(&db)?, "it is damaged");
    db.execute("VACUUM INTO ?", [to.to_str().context("its path is not UTF-8")?])?;
    Ok(File::open(to)?.sync_all()?)
}

/// The agent only appends to these files or replaces them whole, and may delete any meanwhile.
fn copy_folder(from: &Path, to: &Path) -> std::io::Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let (path, copy) = entry.map(|entry| (entry.path(), to.join(entry.file_name())))?;
        let copied = match path.is_dir() {
            true => copy_folder(&path, &copy),
            false => fs::copy(&path, &copy).and_then(|_| File::open(copy)?.sync_all()),
        };
        copied.or_else(|e| if e.kind() == ErrorKind::NotFound { Ok(()) } else { Err(e) })?;
    }
    Ok(())
}

/// `to` is made, and removed again if anything fails.
fn copy_state(from: &Path, to: &Path, databases: &[PathBuf]) -> Result<()> {
    DirBuilder::new().mode(0o700).create(to).with_context(|| format!("cannot create {to:?}"))?;
    let mut present = databases.iter().cloned().chain(folders()).map(|path| within(from, &path));
    let copied = present.try_for_each(|path| {
        let copied = match path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Ok(about) if about.is_dir() => Ok(copy_folder(&path, &within(to, &path))?),
            _ => copy_database(&path, &within(to, &path)),
        };
        copied.with_context(|| format!("cannot copy {path:?}"))
    });
    copied.inspect_err(|_| drop(fs::remove_dir_all(to)))
}

pub fn back_up(folder: &Path) -> Result<()> {
    let store = paths::host_db();
    ensure!(store.try_exists().context("cannot read the state folder")?, "there is no {store:?}");
    ensure!(!folder.exists(), "{folder:?} exists already; name a new folder");
    check_for_loss().context("nothing is backed up")?;
    let history = paths::history();
    let is_damaged = history.exists() && inspect(&history, format_of)?.is_none_or(|it| it == 0);
    let mut wanted = databases().to_vec();
    wanted.retain(|path| !is_damaged || *path != history);
    let partial = beside(&folder.components().collect::<PathBuf>(), ".partial");
    copy_state(&paths::state_dir(), &partial, &wanted)?;
    fs::rename(&partial, folder).with_context(|| format!("cannot create {folder:?}"))?;
    ensure!(!is_damaged, "{folder:?} has everything but {history:?}, which is damaged; {WAY_OUT}");
    Ok(())
}

fn verify(staged: &Path) -> Result<()> {
    let known = [HOST_DB_FORMATS, 1..=FLEET_DB_FORMAT, 1..=history::FORMAT];
    for (path, known) in databases().iter().zip(known) {
        let (copy, name) = (within(staged, path), path.file_name().unwrap_or_default());
        ensure!(copy.exists() || *path != paths::host_db(), "it has no {name:?}");
        if copy.exists() {
            let format =
                inspect(&copy, format_of)?.with_context(|| format!("{name:?} is damaged"))?;
            ensure!(format > 0, "{name:?} holds nothing");
            ensure!(format <= *known.end(), "{name:?} is from a newer xFilter");
            ensure!(known.contains(&format), "{name:?} has a format that no release has written");
        }
    }
    Ok(())
}

/// Returns the folder that the files which it has replaced are in, if there were any.
pub fn restore(backup: &Path) -> Result<Option<PathBuf>> {
    let _claim = super::claim_for_repair()?;
    let (staged, replaced) = (paths::state_dir().join("restoring"), folder_for_replaced());
    ensure!(backup.is_dir(), "{backup:?} is no folder; give one that xfilter state backup made");
    let _ = fs::remove_dir_all(&staged);
    if let Err(error) = copy_state(backup, &staged, &databases()).and_then(|()| verify(&staged)) {
        let _ = fs::remove_dir_all(&staged);
        return Err(error.context(format!("nothing is restored from {backup:?}")));
    }
    // If this is cut short, no agent starts on the mixture.
    ChangeCount::of(&paths::host_db()).note(i32::MAX);
    for path in databases().iter().chain(&folders()) {
        set_aside(path, &replaced)?;
        let copy = within(&staged, path);
        if copy.exists() {
            fs::rename(copy, path).with_context(|| format!("cannot restore {path:?}"))?;
        }
    }
    fs::remove_dir_all(staged)?;
    let history = paths::history();
    let count = history.exists().then(|| inspect(&history, count_of)).transpose()?.flatten();
    ChangeCount::of(&history).note(count.unwrap_or(0));
    vouch_for_stores()?;
    Ok(replaced.exists().then_some(replaced))
}
