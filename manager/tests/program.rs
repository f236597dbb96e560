//! Besides what it checks, this has `cargo test` build the program for the whole-system tests.

use std::process::Command;

#[test]
fn it_states_its_version() {
    let output = Command::new(env!("CARGO_BIN_EXE_case-manager")).arg("--version").output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), concat!("case-manager ", env!("CARGO_PKG_VERSION"), "\n"));
}
