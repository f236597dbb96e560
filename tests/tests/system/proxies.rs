//! Real HAProxy and nginx, set up as the manual shows, before three replicas and before their manager.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Child, Stdio},
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
    time::Duration,
};

use caseledger_client::{dial::DialArgs, is_passing};
use caseledger_proto::{self as pb, convert::case_id};
use caseledger_tests::*;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::{net::TcpStream, time::sleep};
use tonic::Status;

use crate::disks::numbered;

const CASES: usize = 5000;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    HaProxy,
    Nginx,
    NginxWithItsOwnLimits,
}

struct Authority {
    folder: PathBuf,
    issuer: CertifiedIssuer<'static, KeyPair>,
}

impl Authority {
    fn new(folder: &Path) -> Self {
        let mut terms = CertificateParams::default();
        terms.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        terms.distinguished_name.push(DnType::CommonName, "authority");
        let authority = Self {
            folder: folder.into(),
            issuer: CertifiedIssuer::self_signed(terms, KeyPair::generate().unwrap()).unwrap(),
        };
        fs::write(authority.file(), authority.issuer.pem()).unwrap();
        authority.certify("proxy");
        authority
    }

    fn file(&self) -> PathBuf {
        self.folder.join("ca.pem")
    }

    /// Replaces the file of this name with a new certificate and its key.
    fn certify(&self, name: &str) -> String {
        let (key, file) = (KeyPair::generate().unwrap(), self.folder.join(name).with_extension("pem"));
        let terms = CertificateParams::new(["ledger.example", "127.0.0.1"].map(String::from)).unwrap();
        fs::write(&file, terms.signed_by(&key, &self.issuer).unwrap().pem() + &key.serialize_pem()).unwrap();
        file.display().to_string()
    }

    fn secure(&self, node: &mut Node) {
        let file = self.certify("node");
        node.secure(&[file.clone(), file]);
        node.argv.extend(["--tls-ca".into(), self.file().display().to_string()]);
        node.dial.tls_ca = Some(self.file());
    }
}

struct Proxy {
    url: String,
    child: Child,
    port: Port,
}

impl Proxy {
    async fn start(kind: Kind, folder: &Path, nodes: &[&Node]) -> Self {
        let page = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/balancers.md")).unwrap();
        let language = if kind == Kind::HaProxy { "```haproxy\n" } else { "```nginx\n" };
        let (port, shown) = (Port::reserve(), page.split(language).nth(1).unwrap().split("```").next().unwrap());
        let mut text = shown
            .replace("0.0.0.0:443", &port.address().to_string())
            .replace("/etc/caseledger", folder.to_str().unwrap());
        for (number, node) in (1..).zip(nodes) {
            text = text.replace(&format!("10.0.0.{number}:50052"), &node.port.address().to_string());
        }
        let lifts_limit = |line: &str| line.contains("client_max_body_size") || line.contains("_timeout 2h");
        let is_kept =
            |line: &&str| !(line.contains("10.0.0.") || kind == Kind::NginxWithItsOwnLimits && lifts_limit(line));
        let text: String = text.split_inclusive('\n').filter(is_kept).collect();
        let (file, mut program) = (
            folder.join(format!("{}.conf", port.number)),
            command(if kind == Kind::HaProxy { "haproxy" } else { "nginx" }),
        );
        if kind == Kind::HaProxy {
            fs::write(&file, text).unwrap();
            program.arg("-f").arg(&file);
        } else {
            let folders = ["client_body", "fastcgi", "proxy", "scgi", "uwsgi"]
                .map(|kind| format!("{kind}_temp_path .;"))
                .concat();
            let start = format!(
                "daemon off; master_process off; pid {}.pid; events {{ worker_connections 4096; }}",
                port.number
            );
            fs::write(&file, format!("{start} http {{ access_log off; {folders} {text} }}")).unwrap();
            program.args(["-e", "stderr", "-p"]).arg(folder).arg("-c").arg(&file);
        }
        let log = fs::File::create(file.with_extension("log")).unwrap();
        let child = program.stdout(Stdio::null()).stderr(log).spawn().unwrap();
        let mut proxy = Self { url: format!("https://{}", port.address()), child, port };
        eventually("the proxy listens", async || {
            assert!(
                proxy.child.try_wait().unwrap().is_none(),
                "{}",
                fs::read_to_string(file.with_extension("log")).unwrap()
            );
            TcpStream::connect(proxy.port.address()).await.is_ok()
        })
        .await;
        proxy
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// A manager with many cases, and a proxy before it.
struct Site {
    proxy: Proxy,
    authority: Authority,
    vendor: Org,
    cases: Vec<String>,
    cluster: Cluster,
}

impl Site {
    async fn start(kind: Kind) -> Self {
        let mut cluster = Cluster::prepare();
        let authority = Authority::new(cluster.root.path());
        authority.secure(&mut cluster.manager);
        cluster.manager.start().await;
        let vendor = cluster.enrol("vendor").await;
        let cases = cluster.manager.client(&vendor).create_many(CASES).await;
        let proxy = Proxy::start(kind, cluster.root.path(), &[&cluster.manager]).await;
        Self { proxy, authority, vendor, cases: cases.iter().map(|case| case_id(case).into()).collect(), cluster }
    }

    async fn replica(&self) -> Node {
        let mut replica = self.cluster.replica_via(&self.vendor, &self.proxy.url);
        self.authority.secure(&mut replica);
        replica.started().await
    }
}

/// What a client gets that retries as the manual says.
async fn retrying<T>(mut call: impl AsyncFnMut() -> Result<T, Status>) -> T {
    until("the call succeeds", async || call().await.inspect_err(|status| assert!(is_passing(status), "{status}")).ok())
        .await
}

async fn count_cases(client: &Client) -> usize {
    let (mut request, mut count) = (pb::ListCasesRequest { page_size: 1000, ..Default::default() }, 0);
    loop {
        let page = retrying(async || client.ledger().list_cases(request.clone()).await).await.into_inner();
        (request.page_token, count) = (page.next_page_token, count + page.cases.len());
        if request.page_token.is_empty() {
            return count;
        }
    }
}

async fn no_read_is_wrong_and_no_write_fails(kind: Kind) {
    let mut site = Site::start(kind).await;
    let mut replicas = [site.replica().await, site.replica().await, site.replica().await];
    let proxy = Proxy::start(kind, site.cluster.root.path(), &replicas.each_ref()).await;
    let dial = DialArgs { tls_ca: Some(site.authority.file()), plaintext: false };
    let client =
        Client::new(dial.endpoint(&proxy.url).unwrap().connect_lazy(), &site.vendor.token(&site.vendor.actor()));
    let (is_over, written) = (AtomicBool::new(false), AtomicUsize::new(0));

    let writing = async {
        while !is_over.load(Ordering::Relaxed) {
            let number = written.load(Ordering::Relaxed);
            let (case, act) = (&site.cases[number % 100], numbered(number));
            let receipt = retrying(async || client.submit(case, &act).await).await;
            assert_eq!(position(&receipt.ledger_position).index as usize, 1 + number / 100);
            let own = pb::GetCaseRequest {
                case_id: case.clone(),
                min_position: receipt.ledger_position.clone(),
                current: false,
            };
            let shown = retrying(async || client.ledger().get_case(own.clone()).await).await.into_inner().case.unwrap();
            assert_eq!(shown.ledger_position, receipt.ledger_position);
            written.fetch_add(1, Ordering::Relaxed);
            sleep(Duration::from_millis(20)).await;
        }
    };
    let reading = async {
        for (round, case) in
            site.cases.iter().cycle().step_by(37).enumerate().take_while(|_| !is_over.load(Ordering::Relaxed))
        {
            retrying(async || client.try_case(case).await).await;
            if round % 200 == 0 {
                assert_eq!(count_cases(&client).await, CASES);
            }
            sleep(Duration::from_millis(10)).await;
        }
    };
    let goes_on = async || {
        let wanted = written.load(Ordering::Relaxed) + 10;
        eventually("writes go on", async || written.load(Ordering::Relaxed) >= wanted).await;
    };
    let operating = async {
        for replica in &replicas {
            replica.ready().await;
        }
        goes_on().await;
        replicas[0].kill();
        fs::remove_dir_all(&replicas[0].data).unwrap();
        replicas[0].start().await;
        replicas[0].ready().await;
        site.authority.certify("node");
        for node in replicas.iter().chain([&site.cluster.manager]) {
            node.logs("INFO", "renewed certificate").await;
        }
        for node in replicas.iter_mut().chain([&mut site.cluster.manager]) {
            goes_on().await;
            node.stop().await;
            node.start().await;
            node.ready().await;
        }
        goes_on().await;
        is_over.store(true, Ordering::Relaxed);
    };
    tokio::join!(writing, reading, operating);

    let direct = site.cluster.manager.client(&site.vendor);
    for case in site.cases.iter().take(100).chain(site.cases.last()) {
        for replica in &replicas {
            replica.client(&site.vendor).validated(case, direct.tail(case).await).await;
        }
    }
    let session = replicas[0].sign_in(&Node::sign_in_link(&client).await.unwrap()).await;
    let mut page = command("curl");
    page.args(["-fsS", "--noproxy", "*", "-b", &session.cookie, "--cacert"]).arg(site.authority.file());
    assert!(succeed(page.arg(proxy.url.clone() + &session.home)).contains("case 49"));
    assert!(replicas.iter().all(|replica| replica.logged("INFO", "has been silent") == 0));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs HAProxy and curl"]
async fn behind_haproxy_a_wipe_a_renewal_and_a_rolling_restart_go_unnoticed() {
    no_read_is_wrong_and_no_write_fails(Kind::HaProxy).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs nginx and curl"]
async fn behind_nginx_a_wipe_a_renewal_and_a_rolling_restart_go_unnoticed() {
    no_read_is_wrong_and_no_write_fails(Kind::Nginx).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs nginx"]
async fn with_nginxs_own_limits_every_write_succeeds_and_each_drop_is_logged() {
    let site = Site::start(Kind::NginxWithItsOwnLimits).await;
    let replica = site.replica().await;
    let client = replica.client(&site.vendor);
    client.linked().await;
    for case in &site.cases[..100] {
        client.submit(case, &note(&"x".repeat(30_000))).await.unwrap();
    }
    replica.ready().await;
    assert_eq!(count_cases(&client).await, CASES);
    replica.logs("WARN", "KiB sent, and is opened again").await;
    let drops = replica.metric(&site.vendor, "link_drops_total").await as usize;
    assert!(drops >= 2 && replica.logged("INFO", "KiB sent: ") >= drops, "{}", replica.log());
    let direct = site.cluster.manager.client(&site.vendor);
    for case in site.cases.iter().step_by(97) {
        direct.validated(case, direct.tail(case).await).await;
    }
}
