//! The real programs, as child processes.

use std::{
    fs::{self, File},
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

use caseledger_client::dial::DialArgs;
use caseledger_shared::{chain::ActorId, refusal::Result};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::net::TcpSocket;

use crate::{
    client::Client,
    eventually,
    org::Org,
    programs::{command, program},
    until,
};

/// Ten ports in a row that stay this test's across restarts. They lie below those that the system hands out.
pub struct Port {
    pub number: u16,
    _lock: File,
}

/// It binds and does not listen. A child that another test is starting holds a copy of the socket for a moment, and a
/// listening one would keep the port's first user out.
fn try_port(port: u16) -> std::io::Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, port).into())
}

impl Port {
    pub fn reserve() -> Self {
        let folder = std::env::temp_dir().join(format!("caseledger-test-ports-{}", rustix::process::getuid().as_raw()));
        fs::create_dir_all(&folder).unwrap();
        let take = |number: u16| {
            let lock = File::create(folder.join(number.to_string())).ok().filter(|lock| lock.try_lock().is_ok())?;
            (number..number + 10).all(|port| try_port(port).is_ok()).then_some(Self { number, _lock: lock })
        };
        std::iter::repeat_with(|| 10 * fastrand::u16(2000..3200)).take(10_000).find_map(take).expect("a free port")
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number).into()
    }
}

/// A manager or a replica.
pub struct Node {
    /// The program and its flags. A test may change them between starts.
    pub argv: Vec<String>,
    pub actor: ActorId,
    pub data: PathBuf,
    pub url: String,
    pub dial: DialArgs,
    pub port: Port,
    log: PathBuf,
    child: Option<Child>,
}

impl Node {
    pub fn new(name: &str, org: &Org, data: PathBuf) -> Self {
        let (port, text) = (Port::reserve(), |path: &Path| path.display().to_string());
        let argv = [
            &text(&program(name)),
            "--data",
            &text(&data),
            "--identity",
            &text(&org.folder),
            "--listen",
            &port.address().to_string(),
            "--log-format",
            "json",
            "--drain-seconds",
            "0",
        ];
        Self {
            argv: argv.map(String::from).into(),
            actor: org.actor(),
            url: format!("http://{}", port.address()),
            dial: DialArgs::default(),
            log: data.with_extension("log"),
            data,
            port,
            child: None,
        }
    }

    pub fn with<S: ToString>(mut self, flags: impl IntoIterator<Item = S>) -> Self {
        self.argv.extend(flags.into_iter().map(|flag| flag.to_string()));
        self
    }

    pub fn spawn(&mut self) {
        assert!(self.child.is_none(), "the node is running");
        let log = File::options().create(true).append(true).open(&self.log).unwrap();
        self.child =
            Some(command(&self.argv[0]).args(&self.argv[1..]).stdout(Stdio::null()).stderr(log).spawn().unwrap());
    }

    /// Returns once the node listens, or with its log once it has exited.
    pub async fn try_start(&mut self) -> Result<(), String> {
        let before = self.logged("INFO", "is listening");
        self.spawn();
        until("the node listens", async || {
            if self.exit_status().is_some() {
                self.child = None;
                return Some(Err(self.log()));
            }
            (self.logged("INFO", "is listening") > before).then_some(Ok(()))
        })
        .await
    }

    pub async fn start(&mut self) {
        self.try_start().await.unwrap_or_else(|log| panic!("the node did not start:\n{log}"));
    }

    pub async fn started(mut self) -> Self {
        self.start().await;
        self
    }

    /// Starts a node that must refuse to, and returns what it said.
    pub async fn refusal_to_start(&mut self) -> String {
        let before = self.log().len();
        self.spawn();
        assert!(!self.exited().await.success());
        self.log().split_off(before)
    }

    fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.as_mut().expect("the node was started").try_wait().unwrap()
    }

    pub async fn exited(&mut self) -> ExitStatus {
        let status = until("the node exits", async || self.exit_status()).await;
        self.child = None;
        status
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().expect("the node was started").id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid().cast_signed()).unwrap(), signal).unwrap();
    }

    /// SIGTERM, which must end in a clean exit.
    pub async fn stop(&mut self) {
        self.signal(Signal::TERM);
        assert!(self.exited().await.success(), "the node did not stop cleanly:\n{}", self.log());
    }

    /// SIGKILL.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            _ = child.kill();
            _ = child.wait();
        }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// How many lines at `level` contain `text`.
    pub fn logged(&self, level: &str, text: &str) -> usize {
        let is_at_level = |line: &&str| serde_json::from_str::<Value>(line).is_ok_and(|line| line["level"] == level);
        self.log().lines().filter(|line| line.contains(text)).filter(is_at_level).count()
    }

    pub async fn logs(&self, level: &str, text: &str) {
        eventually(&format!("the node logs {text:?} at {level}"), async || self.logged(level, text) > 0).await;
    }

    /// A line of /proc/PID/status, in KiB.
    pub fn memory_kib(&self, name: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().nth(1)?.parse().ok()).unwrap()
    }

    /// The processor time that it has used, to a hundredth of a second.
    pub fn cpu_seconds(&self) -> f64 {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid())).unwrap();
        stat.rsplit(')')
            .next()
            .unwrap()
            .split(' ')
            .skip(12)
            .take(2)
            .map(|ticks| ticks.parse::<f64>().unwrap() / 100.0)
            .sum()
    }

    /// Has it serve TLS from its next start, and its clients trust the certificate.
    pub fn secure(&mut self, [certificate, key]: &[String; 2]) {
        self.argv.extend(["--tls-cert", certificate, "--tls-key", key].map(String::from));
        (self.url, self.dial.tls_ca) = (self.url.replace("http:", "https:"), Some(certificate.into()));
    }

    /// The contents of every file in the data folder.
    pub fn files(&self) -> Vec<(PathBuf, Vec<u8>)> {
        let (mut folders, mut files) = (vec![self.data.clone()], Vec::new());
        while let Some(folder) = folders.pop() {
            for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|file| file.path()) {
                match fs::read(&path) {
                    Ok(bytes) => files.push((path, bytes)),
                    Err(_) => folders.push(path),
                }
            }
        }
        files
    }

    pub fn first_segment(&self) -> PathBuf {
        self.data.join("log/00000000.log")
    }

    /// A client with a fresh token of `org` for this node.
    pub fn client(&self, org: &Org) -> Client {
        self.client_with(&org.token(&self.actor))
    }

    pub fn client_with(&self, token: &str) -> Client {
        Client::new(self.dial.endpoint(&self.url).unwrap().connect_lazy(), token)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- {}\n{}", self.log.display(), lines[lines.len().saturating_sub(12)..].join("\n"));
        }
    }
}

impl Org {
    /// `caseledger` with these arguments, as this organisation at `node`.
    pub fn cli(&self, node: &Node, words: &[&str]) -> Command {
        let mut cli = command(program("caseledger"));
        cli.args(words)
            .env("CASELEDGER_SERVER", &node.url)
            .env("CASELEDGER_IDENTITY", &self.folder)
            .env("CASELEDGER_AUDIENCE", node.actor.as_str());
        cli
    }
}
