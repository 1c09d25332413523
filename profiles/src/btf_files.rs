//! BTF in files, and folders of them as BTFHub has them: `DISTRIBUTION/VERSION/x86_64/RELEASE.btf.tar.xz`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use lzma_rust2::XzReader;
use walkdir::{DirEntry, WalkDir};

use crate::btf::MAX_BTF_BYTES;
use crate::offline::read_at_most;

const ENDINGS: [&str; 3] = [".btf", ".btf.xz", ".btf.tar.xz"];
const MAX_DEPTH: usize = 6;
const MAX_ENTRIES: usize = 200_000;
const MAX_FILES_OF_A_RELEASE: usize = 8;
/// A kernel for another machine can have the same release.
const PASSED_OVER: [&str; 3] = [".git", "arm64", "aarch64"];
/// For an archive's headers, and any small files before the BTF.
const ARCHIVE_BYTES: u64 = 1 << 20;

/// The release that a file is named for.
pub fn release_of(file: &Path) -> Option<&str> {
    let name = file.file_name()?.to_str()?;
    ENDINGS.iter().find_map(|ending| name.strip_suffix(ending))
}

/// The files for a release, each once. The release is a guest's word, so it is only compared.
pub fn btf_files(folder: &Path, release: &str) -> io::Result<BTreeSet<PathBuf>> {
    fs::read_dir(folder)?;
    let is_wanted = |entry: &DirEntry| PASSED_OVER.iter().all(|it| entry.file_name() != *it);
    let walk = WalkDir::new(folder).max_depth(MAX_DEPTH).follow_links(true);
    let mut entries = walk.into_iter().filter_entry(is_wanted);
    let files = entries.by_ref().take(MAX_ENTRIES).flatten().filter(|it| it.file_type().is_file());
    let own = files.filter(|it| release_of(it.path()) == Some(release));
    let found: BTreeSet<_> = own.map(|it| fs::canonicalize(it.path())).collect::<Result<_, _>>()?;
    if entries.next().is_some() {
        Err(io::Error::other(format!("it has more than {MAX_ENTRIES} files")))
    } else if found.len() > MAX_FILES_OF_A_RELEASE {
        Err(io::Error::other(format!(
            "it has more than {MAX_FILES_OF_A_RELEASE} files for that release"
        )))
    } else {
        Ok(found)
    }
}

/// The file's name says how it is packed.
pub(crate) fn read_btf(path: &Path) -> io::Result<Vec<u8>> {
    let (file, name) = (File::open(path)?, path.to_string_lossy());
    if !name.ends_with(".xz") {
        return read_at_most(file, MAX_BTF_BYTES);
    }
    let unpacked = XzReader::new(BufReader::new(file), true);
    if !name.ends_with(".tar.xz") {
        return read_at_most(unpacked, MAX_BTF_BYTES);
    }
    for entry in tar::Archive::new(unpacked.take(MAX_BTF_BYTES as u64 + ARCHIVE_BYTES)).entries()? {
        let entry = entry?;
        if entry.path_bytes().ends_with(b".btf") {
            return read_at_most(entry, MAX_BTF_BYTES);
        }
    }
    Err(io::Error::other("the archive has no .btf file"))
}

#[test]
fn a_release_is_found_once_under_any_alias_and_is_never_a_path() {
    let folder = tempfile::tempdir().unwrap();
    let root = fs::canonicalize(folder.path()).unwrap();
    let wanted = ["ubuntu/18.04/x86_64/5.4.0-9.btf", "ubuntu/20.04/x86_64/5.4.0-9.btf.tar.xz"];
    let others = ["ubuntu/20.04/arm64/5.4.0-9.btf.tar.xz", "ubuntu/20.04/x86_64/5.4.0-91.btf.xz"];
    for file in wanted.iter().chain(&others).map(|it| root.join(it)) {
        fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, "")).unwrap();
    }
    for (link, target) in [("ubuntu/focal", "20.04"), ("ubuntu/loop", "..")] {
        std::os::unix::fs::symlink(target, root.join(link)).unwrap();
    }
    assert_eq!(btf_files(&root, "5.4.0-9").unwrap(), wanted.map(|it| root.join(it)).into());
    assert_eq!(btf_files(&root, "ubuntu/18.04/x86_64/5.4.0-9").unwrap(), [].into());
    assert!(btf_files(&root.join("none"), "5.4.0-9").is_err());
}
