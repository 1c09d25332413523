use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::path::PathBuf;
use std::{env, fs};

use libbpf_cargo::SkeletonBuilder;

const INSPECTOR: &str = "-I../../inspector/include";

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    // With the BPF target, clang does not look in Debian's multiarch folder for <asm/types.h>.
    let multiarch = format!("-I/usr/include/{}-linux-gnu", env::var("CARGO_CFG_TARGET_ARCH")?);
    for name in ["port", "address_space", "bans", "floor"] {
        SkeletonBuilder::new()
            .source(format!("bpf/{name}.bpf.c"))
            .obj(out.join(format!("{name}.bpf.o")))
            .clang_args([
                &multiarch,
                INSPECTOR,
                "-ffreestanding",
                "-Wall",
                "-Wextra",
                "-Werror",
                "-mcpu=v3",
            ])
            .build_and_generate(out.join(format!("{name}.skel.rs")))?;
    }
    let mut hasher = DefaultHasher::new();
    hasher.write(&fs::read(out.join("port.bpf.o"))?);
    println!("cargo::rustc-env=XF_PORT_PROGRAMS={:x}", hasher.finish());
    bindgen::builder()
        .header("bpf/shared.h")
        .allowlist_item("(xf|XF)_.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .derive_partialeq(true)
        .parse_callbacks(Box::new(PlainData))
        .generate()?
        .write_to_file(out.join("shared.rs"))?;
    bindgen::builder()
        .header("bpf/probe/shared.h")
        .clang_args([INSPECTOR, "-ffreestanding"])
        .allowlist_file("bpf/probe/shared.h")
        .allowlist_recursively(false)
        .derive_debug(false)
        .generate()?
        .write_to_file(out.join("probe.rs"))?;
    println!("cargo::rerun-if-changed=bpf\ncargo::rerun-if-changed=../../inspector/include");
    Ok(())
}

/// `Pod` also proves, at compile time, that a struct has no padding.
#[derive(Debug)]
struct PlainData;

impl bindgen::callbacks::ParseCallbacks for PlainData {
    fn add_derives(&self, _: &bindgen::callbacks::DeriveInfo<'_>) -> Vec<String> {
        vec!["bytemuck::Pod".into(), "bytemuck::Zeroable".into()]
    }
}
