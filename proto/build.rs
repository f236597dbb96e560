//! Compiles the .proto files with protox, so that a build needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use tonic_prost_build::Builder;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=caseledger");
    let files = ["ledger", "manager", "replica", "trust"].map(|name| format!("caseledger/v1/{name}.proto"));
    let mut compiler = protox::Compiler::new(["."])?;
    compiler.include_source_info(true).include_imports(true).open_files(files)?;
    let (out, stubs) = (PathBuf::from(env::var("OUT_DIR")?), |codec| tonic_prost_build::configure().codec_path(codec));
    fs::write(out.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;
    stubs("crate::ClientCodec").build_server(false).compile_fds(compiler.file_descriptor_set())?;

    fs::create_dir_all(out.join("node"))?;
    let pack = |stubs: Builder, name: &str| stubs.extern_path(format!(".caseledger.v1.{name}"), "crate::Packed");
    let node =
        ["SubmitStreamRequest", "ReplayResponse", "SyncResponse"].into_iter().fold(stubs("crate::NodeCodec"), pack);
    Ok(node
        .extern_path(".caseledger.v1", "crate")
        .out_dir(out.join("node"))
        .compile_fds(compiler.file_descriptor_set())?)
}
