//! `xfilter profile`. Only `verify` needs the agent.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use serde::Serialize;
use serde_json::json;
use xfilter_api::shapes::Trial;
use xfilter_config::paths;
use xfilter_profiles::{Build as KernelBuild, Profile, release_of};

use crate::output::{Output, or_dash, table, titled};
use crate::{client, history, vm};

#[derive(Subcommand)]
pub enum Command {
    /// Make a profile for a kernel that has no BTF or kallsyms
    Build(Build),
    /// List the stored profiles
    List,
    /// Show a profile's symbols and offsets
    Show {
        /// A stored profile's name, or a file
        profile: String,
    },
    /// Check the profiles for a VM's kernel against the running guest
    Verify { name: String },
}

#[derive(Args)]
pub struct Build {
    /// The vmlinux from the kernel's debug package
    #[arg(required_unless_present = "btf", conflicts_with_all = ["btf", "system_map", "release"])]
    vmlinux: Option<PathBuf>,
    /// BTF in place of a vmlinux: raw, or as .btf.xz or .btf.tar.xz
    #[arg(long, value_name = "FILE")]
    btf: Option<PathBuf>,
    /// The System.map that goes with the BTF, for a kernel without kallsyms
    #[arg(long, value_name = "FILE")]
    system_map: Option<PathBuf>,
    /// What uname -r prints in the guest [default: from a name like System.map-RELEASE or RELEASE.btf]
    #[arg(long)]
    release: Option<String>,
    /// Write it here instead of storing it for the agent
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Serialize)]
struct Listed {
    name: String,
    #[serde(flatten)]
    build: Option<KernelBuild>,
    problem: Option<String>,
}

impl Command {
    pub fn run(self, output: Output) -> Result<()> {
        match self {
            Self::Build(build) => build.run(output),
            Self::List => list(output),
            Self::Show { profile } => show(&profile, output),
            Self::Verify { name } => verify(&name, output),
        }
    }
}

impl Build {
    fn release(&self) -> Result<&str> {
        let of_map =
            || self.system_map.as_ref()?.file_name()?.to_str()?.strip_prefix("System.map-");
        let of_btf =
            || release_of(self.btf.as_ref()?).filter(|it| it.starts_with(char::is_numeric));
        let release = self.release.as_deref().or_else(of_map).or_else(of_btf).map(str::trim);
        let release = release.context(
            "say which kernel this is for with --release, as uname -r prints it in the guest",
        )?;
        ensure!(
            release.starts_with(char::is_numeric) && !release.contains([' ', '/']),
            "{release:?} is no kernel's release; give what uname -r prints in the guest, such as 5.4.0-42-generic"
        );
        Ok(release)
    }

    fn run(self, output: Output) -> Result<()> {
        let profile = match (&self.vmlinux, &self.btf, &self.system_map) {
            (Some(vmlinux), ..) => Profile::from_vmlinux(vmlinux)?,
            (None, None, _) => bail!("give a vmlinux, or --btf"),
            (None, Some(btf), None) => Profile::from_btf(btf, self.release()?)?,
            (None, Some(btf), Some(map)) => Profile::from_system_map(map, btf, self.release()?)?,
        };
        let library = paths::profiles();
        let path = match self.output {
            Some(path) => profile
                .write(&path)
                .with_context(|| format!("cannot write {path:?}"))
                .map(|()| path)?,
            None => library
                .add(&profile)
                .inspect(|path| history::audit_own("profile build", &path.to_string_lossy()))
                .with_context(|| {
                    format!("cannot write in {:?}; run this as root, or use --output", library.0)
                })?,
        };
        let release = &profile.build.release;
        output.show(&json!({"path": path.to_string_lossy(), "release": release}), |_| {
            format!("wrote {path:?} for Linux {release}")
        })
    }
}

fn list(output: Output) -> Result<()> {
    let library = paths::profiles();
    let profiles = library.profiles().with_context(|| format!("cannot read {:?}", library.0))?;
    let listed = profiles.into_iter().map(|(name, profile)| Listed {
        name,
        problem: profile.as_ref().err().map(ToString::to_string),
        build: profile.ok().map(|profile| profile.build),
    });
    let row = |Listed { name, build, problem }: &Listed| match build {
        Some(build) => [name.clone(), build.release.clone(), or_dash(build.build_id.as_ref())],
        None => [name.clone(), "-".into(), format!("unusable: {}", or_dash(problem.as_ref()))],
    };
    output.show(&listed.collect(), |listed: &Vec<Listed>| {
        titled(["NAME", "RELEASE", "BUILD ID"], listed.iter().map(row))
    })
}

fn show(name: &str, output: Output) -> Result<()> {
    let path = if Path::new(name).is_file() {
        name.into()
    } else {
        paths::profiles().path_of(name.trim_end_matches(".json"))
    };
    let profile = Profile::read(&path).with_context(|| format!("cannot use {path:?}"))?;
    output.show(&profile.to_json(), |_| {
        let KernelBuild { release, banner, build_id } = &profile.build;
        let about = [
            ("release", release.clone()),
            ("banner", or_dash(banner.as_ref())),
            ("build id", or_dash(build_id.as_ref())),
        ];
        let symbols = profile
            .symbols
            .iter()
            .map(|(name, offset)| [name.clone(), format!("_text + {offset:#x}")]);
        let layout = profile.layout.iter().map(|(path, bits)| match bits % 8 {
            0 => [path.clone(), (bits / 8).to_string()],
            bit => [path.clone(), format!("{}, bit {bit}", bits / 8)],
        });
        let about = table(about.map(|(name, value)| [name.into(), value]));
        [
            about,
            if profile.has_only_types() {
                "Its symbols are taken from the guest.".into()
            } else {
                titled(["SYMBOL", "ADDRESS"], symbols)
            },
            titled(["MEMBER OR STRUCT", "OFFSET OR SIZE"], layout),
        ]
        .join("\n\n")
    })
}

fn verify(name: &str, output: Output) -> Result<()> {
    let trials: Vec<Trial> = client::get(&(vm::route(name)? + "/profiles"))?;
    let row = |trial: &Trial| {
        let result = match (&trial.problem, trial.differences.as_deref()) {
            (Some(problem), _) => problem.clone(),
            (None, None) => "fits".into(),
            (None, Some([])) => "fits, and agrees with the guest's own".into(),
            (None, Some(entries)) => {
                format!("disagrees with the guest's own on {}", entries.join(", "))
            }
        };
        [trial.profile.clone(), result]
    };
    output.show(&trials, |trials| titled(["PROFILE", "RESULT"], trials.iter().map(row)))?;
    ensure!(
        trials.iter().all(|trial| trial.fits || !trial.stored),
        "{name}: a stored profile is wrong for its kernel; remove or rebuild it"
    );
    ensure!(
        trials.iter().any(|trial| trial.fits),
        "{name}: no profile fits; make one with xfilter profile build"
    );
    Ok(())
}
