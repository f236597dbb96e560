//! Running the real programs to their end.

use std::{
    path::PathBuf,
    process::{Command, Stdio},
};

/// One of the three programs, as built beside this executable.
pub fn program(name: &str) -> PathBuf {
    let own = std::env::current_exe().unwrap();
    let found = own.ancestors().skip(1).take(2).map(|folder| folder.join(name)).find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("{name} is not built; run `cargo test` for the whole workspace"))
}

/// A command that none of the caller's own settings reach.
pub fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("CASELEDGER_")) {
        command.env_remove(name);
    }
    command.env("CASELEDGER_CONFIG", "/nonexistent/caseledger.json").stdin(Stdio::null());
    command
}

/// Runs the command, which must succeed, and returns its output.
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let (out, errors) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{command:?} failed:\n{out}\n{errors}");
    out.into_owned()
}

/// Runs the command, which must fail, and returns its exit code and what it said.
pub fn fail(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    assert!(!output.status.success(), "{command:?} succeeded:\n{}", String::from_utf8_lossy(&output.stdout));
    (output.status.code().expect("an exit code"), String::from_utf8_lossy(&output.stderr).into_owned())
}
