//! The commands in the docs, and those that `caseledger dev` prints, run as a reader would paste them.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Stdio},
};

use caseledger_shared::refusal::Result;
use caseledger_tests::*;
use rustix::process::{Pid, Signal, kill_process};

/// A running `caseledger dev`.
struct Dev {
    child: Child,
    printed: Vec<String>,
}

impl Dev {
    fn start(folder: &Path, port: &Port, flags: &[&str]) -> Self {
        let mut dev = command(program("caseledger"));
        dev.current_dir(folder)
            .args(["dev", "--port", &port.number.to_string()])
            .args(flags)
            .env("CASELEDGER_CONFIG", folder.join("config.json"));
        let mut child = dev.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let printed = lines.take_while(|line| line != "Ready.").collect();
        Self { child, printed }
    }

    fn commands(&self) -> String {
        self.printed.iter().filter_map(|line| line.strip_prefix("    ")).collect::<Vec<_>>().join("\n")
    }

    fn interrupt(mut self) {
        kill_process(Pid::from_child(&self.child), Signal::INT).unwrap();
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Dev {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Runs a script that stops at its first failure, with the programs on its path, and ends what it leaves running.
fn paste(folder: &Path, script: &str) -> String {
    let path = format!("{}:{}", program("caseledger").parent().unwrap().display(), std::env::var("PATH").unwrap());
    let script = format!("trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT\nset -e\n{script}");
    let mut shell = command("timeout");
    succeed(
        shell
            .args(["200", "bash", "-c", &script])
            .current_dir(folder)
            .env("PATH", path)
            .env("CASELEDGER_CONFIG", folder.join("config.json")),
    )
}

/// Runs a page's `sh` blocks on free ports. Each line of a `text` block after one must be in that block's output.
fn follow_page(page: &str) {
    let (folder, port) = (tempfile::tempdir().unwrap(), Port::reserve());
    let text = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs").join(page)).unwrap();
    let text = (0..9)
        .fold(text, |text, offset| text.replace(&(50051 + offset).to_string(), &(port.number + offset).to_string()));
    let (mut script, mut expected) = (format!("export CASELEDGER_PORT={}\n", port.number), Vec::<Vec<&str>>::new());
    for block in text.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) => {
                script += &format!("{commands}\necho END-OF-BLOCK\n");
                expected.push(Vec::new());
            }
            ("text", lines) => {
                expected.last_mut().unwrap().extend(lines.lines().map(str::trim).filter(|line| *line != "..."))
            }
            _ => {}
        }
    }
    let output = paste(folder.path(), &script);
    assert!(expected.concat().len() >= 5, "{page} shows no output to check");
    for (printed, lines) in output.split("END-OF-BLOCK").zip(expected) {
        for line in lines {
            // Three dots stand for what differs from run to run.
            assert!(
                line.split("...").all(|part| printed.contains(part)),
                "{page} shows {line:?}, but the commands print:\n{printed}"
            );
        }
    }
}

#[test]
#[ignore = "needs grpcurl"]
fn the_commands_that_dev_prints_work_when_pasted_and_a_second_run_goes_on() {
    let (folder, port) = (tempfile::tempdir().unwrap(), Port::reserve());
    for run in 1..=2 {
        let dev = Dev::start(folder.path(), &port, &["--dir", "a folder"]);
        let list =
            format!(r#"grpcurl -plaintext -H "$MANAGER_AUTH" {} caseledger.v1.Ledger/ListCases"#, port.address());
        let output = paste(folder.path(), &format!("{}\n{list}", dev.commands()));
        assert_eq!(
            (output.matches("Reproduced on 2.4.").count(), output.matches("\"seed\"").count()),
            (2, run),
            "{output}"
        );
        dev.interrupt();
        assert!((0..3).all(|offset| std::net::TcpListener::bind(("127.0.0.1", port.number + offset)).is_ok()));
    }
}

#[test]
#[ignore = "needs grpcurl"]
fn the_demo_stops_half_way_and_its_commands_go_on_from_there() {
    let (folder, port) = (tempfile::tempdir().unwrap(), Port::reserve());
    for run in 1..=2 {
        let dev = Dev::start(folder.path(), &port, &["--demo"]);
        let output = paste(folder.path(), &dev.commands());
        assert!(output.contains(r#""embargoState": "ACTIVE""#) && output.contains("A patch is in review"), "{output}");
        assert_eq!(
            (output.contains("INVITATION_KIND_CASE"), output.contains(r#""duplicate": true"#)),
            (run == 1, run == 2)
        );
        dev.interrupt();
    }
}

#[test]
#[ignore = "needs grpcurl and jq"]
fn the_tutorial_runs() {
    follow_page("tutorial.md");
}

#[test]
#[ignore = "needs grpcurl and jq"]
fn the_convergence_walk_through_runs() {
    follow_page("convergence.md");
}

#[test]
#[ignore = "needs jq"]
fn the_disclosure_runs_with_the_command_alone() {
    follow_page("cli.md");
}

#[test]
#[ignore = "needs openssl, curl and jq"]
fn the_operators_commands_run() {
    follow_page("operations.md");
}
