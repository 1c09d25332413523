//! The profile that each guest's own tables or a BTF file last gave, so that an agent which restarts need not read
//! them all again. It is checked against the running kernel like any other.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use xfilter_config::paths;
use xfilter_guest::Source;
use xfilter_profiles::Profile;
use xfilter_rules::VmId;

/// Another build may read more of a kernel, or read it better, so each has a folder of its own.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = fs::metadata("/proc/self/exe").map(|it| (it.ino(), it.ctime()));
    let (all, (inode, changed)) = (paths::last_profiles(), program.unwrap_or_default());
    let own = all.join(format!("{inode}-{changed}"));
    if !own.exists() {
        let _ = fs::remove_dir_all(all);
    }
    own
});

fn path_of(vm: &VmId) -> PathBuf {
    FOLDER.join(format!("{}.json", vm.reference()))
}

pub(crate) fn recall(vm: &VmId) -> Option<(Arc<Profile>, Source)> {
    let (profile, source): (Profile, _) =
        serde_json::from_slice(&fs::read(path_of(vm)).ok()?).ok()?;
    Some((profile.into(), source))
}

/// If it fails, only time is lost.
pub(crate) fn keep(vm: &VmId, profile: &Profile, source: &Source) {
    let text = serde_json::to_vec(&(profile, source)).unwrap_or_default();
    let _ = fs::create_dir_all(&*FOLDER).and_then(|()| fs::write(path_of(vm), text));
}

pub(crate) fn forget(vm: &VmId) {
    let _ = fs::remove_file(path_of(vm));
}
