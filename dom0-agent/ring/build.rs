use std::env;
use std::error::Error;
use std::path::PathBuf;

fn main() -> Result<(), Box<dyn Error>> {
    cc::Build::new()
        .files(["guard", "intake", "reader", "ring", "writer"].map(|name| format!("src/{name}.c")))
        .include("include")
        .std("gnu11")
        .warnings_into_errors(true)
        .try_compile("xf_ring")?;
    bindgen::builder()
        .header("include/xf_ring.h")
        .allowlist_item("(xf|XF)_.*")
        .derive_default(true)
        .generate_comments(false)
        .generate()?
        .write_to_file(PathBuf::from(env::var("OUT_DIR")?).join("sys.rs"))?;
    println!("cargo::rerun-if-changed=src\ncargo::rerun-if-changed=include");
    Ok(())
}
