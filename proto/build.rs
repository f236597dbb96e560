//! Compiles the .proto files with protox, so that a build needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=caseledger");
    let files = ["ledger", "manager", "replica", "trust"].map(|name| format!("caseledger/v1/{name}.proto"));
    let mut compiler = protox::Compiler::new(["."])?;
    compiler.include_source_info(true).include_imports(true).open_files(files)?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), compiler.encode_file_descriptor_set())?;
    tonic_prost_build::configure().codec_path("crate::Codec").compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
