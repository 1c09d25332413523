//! The profile that each guest's own tables last gave, so that an agent which restarts need not read
//! them all again. It is checked against the running kernel like any other.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::LazyLock;

use xfilter_config::paths;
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

pub(crate) fn recall(vm: &VmId) -> Option<Profile> {
    Profile::read(&path_of(vm)).ok()
}

/// If it fails, only time is lost.
pub(crate) fn keep(vm: &VmId, profile: &Profile) {
    let _ = fs::create_dir_all(&*FOLDER).and_then(|()| profile.write(&path_of(vm)));
}

pub(crate) fn forget(vm: &VmId) {
    let _ = fs::remove_file(path_of(vm));
}
