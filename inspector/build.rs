use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    let mut sources = fs::read_dir("src")?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>, std::io::Error>>()?;
    sources.retain(|path| path.extension().is_some_and(|extension| extension == "c"));
    sources.sort();
    cc::Build::new()
        .files(sources)
        .include("include")
        .std("gnu11")
        .flags(["-ffreestanding", "-fno-strict-aliasing", "-Wall", "-Wextra", "-Werror"])
        .try_compile("xf_inspector")?;
    bindgen::builder()
        .header("include/xf_hypercall.h")
        .clang_arg("-ffreestanding")
        .allowlist_item("(xf|XF)_.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .generate()?
        .write_to_file(PathBuf::from(env::var("OUT_DIR")?).join("sys.rs"))?;
    println!("cargo::rerun-if-changed=src\ncargo::rerun-if-changed=include");
    Ok(())
}
