//! The Compose file that users run, in real containers.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use caseledger_client::dial::DialArgs;
use caseledger_tests::*;
use serde_json::Value;

/// One Compose project, taken down with its volumes when the test ends.
pub struct Compose {
    program: String,
    project: String,
    files: &'static str,
    profile: &'static str,
    pub port: Port,
}

impl Compose {
    /// The profile `dev` builds faster. `release` is what users run.
    pub fn build(profile: &'static str) -> Self {
        Self::build_from("docker-compose.yml", profile)
    }

    /// `CASELEDGER_TEST_COMPOSE` names another Compose program.
    fn build_from(files: &'static str, profile: &'static str) -> Self {
        let (program, port) =
            (std::env::var("CASELEDGER_TEST_COMPOSE").unwrap_or("docker-compose".into()), Port::reserve());
        let compose = Self { program, project: format!("caseledgertest{}", port.number), files, profile, port };
        compose.run("build");
        compose
    }

    pub fn command(&self) -> std::process::Command {
        let mut compose = command(&self.program);
        compose
            .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))
            .env("COMPOSE_PROJECT_NAME", &self.project)
            .env("COMPOSE_FILE", self.files);
        compose.env("CASELEDGER_PROFILE", self.profile).env("CASELEDGER_PORT", self.port.number.to_string());
        compose
    }

    pub fn run(&self, words: &str) -> String {
        tokio::task::block_in_place(|| succeed(self.command().args(words.split(' '))).trim().to_owned())
    }

    /// What `docker inspect` says of the service's containers.
    pub fn containers(&self, service: &str) -> Vec<Value> {
        let ids = self.run(&format!("ps -q {service}"));
        serde_json::from_str(&succeed(command("docker").arg("inspect").args(ids.lines()))).unwrap()
    }

    pub async fn healthy(&self, service: &str, count: usize) -> Vec<Value> {
        let is_healthy = |container: &Value| container["State"]["Health"]["Status"] == "healthy";
        until("the containers are healthy", async || {
            Some(self.containers(service)).filter(|all| all.len() == count && all.iter().all(is_healthy))
        })
        .await
    }

    /// The address at which the container's one port is published.
    pub fn address(container: &Value) -> Option<String> {
        let published = &container["NetworkSettings"]["Ports"].as_object()?.values().next()?[0];
        Some(format!("{}:{}", published["HostIp"].as_str()?, published["HostPort"].as_str()?))
    }

    pub fn client(address: &str, token: &str) -> Client {
        // Dialling refuses plaintext to any address but loopback, so this also checks where ports are published.
        Client::new(DialArgs::default().endpoint(&format!("http://{address}")).unwrap().connect_lazy(), token)
    }

    pub async fn replicas(&self, count: usize, token: &str) -> Vec<Client> {
        self.healthy("replica", count)
            .await
            .iter()
            .map(|container| Self::client(&Self::address(container).unwrap(), token))
            .collect()
    }
}

impl Drop for Compose {
    fn drop(&mut self) {
        if std::thread::panicking() {
            _ = self.command().args(["logs", "--tail", "20"]).status();
        }
        _ = self.command().args(["down", "--volumes", "--rmi", "local", "--timeout", "3"]).output();
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Docker, Compose, grpcurl and jq"]
async fn compose_scales_under_writes_and_keeps_every_entry() {
    let compose = Compose::build("dev");
    compose.run("up -d");
    let token = compose.run("exec -T replica caseledger token");
    let writer = compose.replicas(2, &token).await.remove(0);
    for container in [compose.healthy("manager", 1).await, compose.containers("replica")].concat() {
        assert_eq!(container["Config"]["User"], "10001");
        let own = if container["Path"] == "case-manager" { "manager-identity" } else { "vendor-identity" };
        let mounts = container["Mounts"].as_array().unwrap().iter().map(|mount| mount["Name"].as_str().unwrap());
        assert!(
            mounts
                .filter(|name| name.ends_with("-identity") || name.ends_with("master-keys"))
                .all(|name| name.ends_with(own))
        );
    }
    writer.linked().await;
    let (case, is_scaled) = (writer.create("scaled").await, Arc::new(AtomicBool::new(false)));
    let writing = tokio::spawn({
        let (case, is_scaled) = (case.clone(), is_scaled.clone());
        async move {
            while !is_scaled.load(Ordering::Relaxed) {
                writer.submit(&case, &note("while scaling")).await.unwrap();
                tokio::time::sleep(std::time::Duration::from_millis(10)).await;
            }
        }
    });
    compose.run("up -d --scale replica=5");
    let replicas = compose.replicas(5, &token).await;
    is_scaled.store(true, Ordering::Relaxed);
    writing.await.unwrap();
    let manager_token = compose.run("exec -T replica caseledger token --audience https://manager.example");
    let manager = || Compose::client(&compose.port.address().to_string(), &manager_token);
    let chain = Chain::of(&manager(), &case).await;
    assert!(chain.entries.len() > 10);
    for replica in &replicas {
        replica.reaches(&case, chain.tail()).await;
    }

    let readme = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../README.md")).unwrap();
    let example =
        readme.split("```sh\n").find(|block| block.contains("Ledger/Replay")).unwrap().split("```").next().unwrap();
    let mut shell = command("bash");
    shell.args([
        "-ec",
        &example.replace("docker-compose", &compose.program).replace("50051", &compose.port.number.to_string()),
    ]);
    let settings = compose.command();
    shell
        .current_dir(settings.get_current_dir().unwrap())
        .envs(settings.get_envs().filter_map(|(name, value)| Some((name, value?))));
    assert!(succeed(&mut shell).contains("Reproduced on 2.4."));

    let mut follower = replicas[4].follow(&case).await;
    let last = position(&replicas[1].submit(&case, &note("followed")).await.unwrap().ledger_position);
    while position(&soon("an entry", follower.message()).await.unwrap().unwrap().ledger_position) != last {}
    assert_eq!(manager().read(&case, Some(chain.tail())).await.unwrap().2, [last.index]);
    assert_eq!(manager().read(&case, Some(last)).await.unwrap().0, caseledger_proto::Standing::AtTail);
    assert_eq!(manager().read(&case, None).await.unwrap().2.len(), chain.entries.len() + 1);
    let chain = Chain::of(&manager(), &case).await;

    compose.run("up -d --scale replica=3");
    compose.run("stop manager");
    assert_eq!(compose.run("logs manager").matches("ERROR").count(), 0);
    let replica = compose.replicas(3, &token).await.remove(1);
    assert_eq!(replica.entries(&case).await, chain.entries);
    assert_eq!(replica.submit(&case, &note("no manager")).await.unwrap_err().code(), tonic::Code::Unavailable);

    compose.run("exec -T replica test -s /etc/ssl/certs/ca-certificates.crt");
    let volumes = || succeed(command("docker").args(["volume", "ls", "--quiet"]));
    let before = volumes();
    compose.run("down");
    compose.run("up -d --scale replica=5");
    assert_eq!(volumes(), before);
    for replica in compose.replicas(5, &token).await.into_iter().chain([manager()]) {
        replica.reaches(&case, chain.tail()).await;
        assert_eq!(replica.entries(&case).await, chain.entries);
    }
    assert_eq!(manager().peers(&case).await.iter().filter(|peer| !peer.node.is_empty()).count(), 5);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Docker and Compose"]
async fn long_the_override_runs_two_managers_on_postgresql() {
    let compose = Compose::build_from("docker-compose.yml:docker-compose.postgres.yml", "release");
    compose.run("up -d");
    let client = compose.replicas(2, &compose.run("exec -T replica caseledger token")).await.remove(0);
    compose.healthy("second-manager", 1).await;
    client.linked().await;
    let case = client.create("on two managers").await;
    compose.run("kill manager");
    let receipt =
        until("the other takes over", async || client.submit(&case, &crate::disks::numbered(1)).await.ok()).await;
    assert_eq!(position(&receipt.ledger_position).index, 1);

    // The same identity must not start again on a store of its own.
    let mut plain = compose.command();
    plain.env("COMPOSE_FILE", "docker-compose.yml").args(["run", "--rm", "--no-deps", "-T", "manager"]);
    let output = tokio::task::block_in_place(|| plain.output().unwrap());
    assert!(String::from_utf8_lossy(&output.stderr).contains("give --store"), "{output:?}");
}
