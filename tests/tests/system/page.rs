//! The read-only pages, over HTTP and in a real browser.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Stdio},
    time::Duration,
};

use caseledger_shared::identity::Scope;
use caseledger_tests::*;
use http::StatusCode;
use serde_json::{Value, json};

/// Every page that the client's actor can get of the case, without what changes by itself.
pub async fn pages_seen_by(node: &Node, client: &Client, case: &str) -> Vec<String> {
    let session = match Node::sign_in_link(client).await {
        Ok(link) => node.sign_in(&link).await,
        Err(status) => return vec![status.message().into()],
    };
    let mut pages = Vec::new();
    for path in [String::new(), case.into(), format!("{case}?through=2147483647")] {
        let page = node.page(&session, &path).await;
        pages.push(format!("{} {}", page.status(), page.body()));
    }
    pages
}

#[tokio::test]
async fn a_link_signs_in_once_at_one_node_and_the_sign_in_ends_with_its_token_or_key() {
    let (cluster, vendor, client) = Cluster::with_vendor().await;
    let (replica, case) = (cluster.replica(&vendor).await, client.create("under wraps").await);
    let (manager, link) = (&cluster.manager, Node::sign_in_link(&client).await.unwrap());
    assert_eq!(replica.get(&link, &[]).await.status(), StatusCode::UNAUTHORIZED);
    let session = manager.sign_in(&link).await;
    assert_eq!(manager.get(&link, &[]).await.status(), StatusCode::UNAUTHORIZED);
    assert!(manager.page(&session, "").await.body().contains("under wraps"));

    let stranger = Session { home: session.home.clone(), cookie: "session=0".into() };
    for (node, session) in [(&replica, &session), (manager, &stranger)] {
        let page = node.page(session, &case).await;
        assert!(page.status() == StatusCode::UNAUTHORIZED && !page.body().contains("under wraps"));
    }
    let as_token = manager.client_with(session.cookie.trim_start_matches("session="));
    assert_eq!(as_token.submit(&case, &note("by cookie")).await.unwrap_err().code(), tonic::Code::Unauthenticated);
    assert!(!manager.log().contains(link.trim_start_matches("/sign-in?code=")));

    let brief = until("a brief sign-in is made in time", async || {
        Node::sign_in_link(&manager.client_with(&vendor.token_for(
            &manager.actor,
            Duration::from_secs(2),
            Scope::Unlimited,
        )))
        .await
        .ok()
    });
    let (brief, live) = (manager.sign_in(&brief.await).await, format!("{case}?await=1"));
    eventually("the token ends", async || manager.page(&brief, &live).await.status() == StatusCode::UNAUTHORIZED).await;
    assert_eq!(manager.page(&session, &case).await.status(), StatusCode::OK);
    vendor.run(&["rotate"]);
    eventually("the key ends", async || manager.page(&session, &live).await.status() == StatusCode::UNAUTHORIZED).await;
}

pub const HOSTILE: &str = "<img src=x onerror=alert(1)>\u{1b}[2J\r\n\u{202e}txet";

#[tokio::test]
async fn hostile_text_stays_text_under_a_strict_policy() {
    let (cluster, _, client) = Cluster::with_vendor().await;
    let case = client.create(HOSTILE).await;
    client.act(&case, note(HOSTILE)).await;
    let session = cluster.manager.sign_in(&Node::sign_in_link(&client).await.unwrap()).await;
    for (path, copies) in [("", 1), (&case, 2)] {
        let page = cluster.manager.page(&session, path).await;
        assert!(page.body().matches("&lt;img src=x").count() >= copies, "{}", page.body());
        assert!(!page.body().contains("<img") && !page.body().contains(['\u{1b}', '\r', '\u{202e}']));
        let policy = page.headers()["content-security-policy"].to_str().unwrap();
        assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"));
    }
}

#[tokio::test]
async fn the_timeline_is_paged_and_shows_what_each_sender_knew() {
    let (cluster, _, client) = Cluster::with_vendor().await;
    let case = client.create("long").await;
    client.fill(&case, 60, "all stamped at entry 0").await;
    let session = cluster.manager.sign_in(&Node::sign_in_link(&client).await.unwrap()).await;
    let newest = cluster.manager.page(&session, &case).await.into_body();
    assert_eq!(newest.matches("<li").count() - newest.matches("<link").count(), 50);
    assert!(newest.contains("had seen up to 0, not the 59 after") && newest.contains("?through=10"));
    let oldest = cluster.manager.page(&session, &format!("{case}?through=10")).await.into_body();
    assert!(oldest.contains("had seen all before") && !oldest.contains("Older entries"));
}

/// Headless Chromium, driven over its debugging pipe.
struct Browser {
    child: Child,
    answers: BufReader<ChildStdout>,
    tab: Value,
    _profile: tempfile::TempDir,
}

impl Browser {
    fn start() -> Self {
        let (profile, mut shell) = (tempfile::tempdir().unwrap(), command("sh"));
        let flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --remote-debugging-pipe \
            '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1' --user-data-dir=\"$0\"";
        shell.args(["-c", &format!("exec chromium {flags} 3<&0 4>&1 >/dev/null 2>&1")]).arg(profile.path());
        let mut child = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut browser =
            Self { answers: BufReader::new(child.stdout.take().unwrap()), child, tab: Value::Null, _profile: profile };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"}))["targetId"].take();
        browser.tab =
            browser.call("Target.attachToTarget", json!({"targetId": target, "flatten": true}))["sessionId"].take();
        browser
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        let mut call = json!({"id": 1, "method": method, "params": params});
        if !self.tab.is_null() {
            call["sessionId"] = self.tab.clone();
        }
        write!(self.child.stdin.as_ref().unwrap(), "{call}\0").unwrap();
        let mut messages =
            (&mut self.answers).split(0).map(|message| serde_json::from_slice::<Value>(&message.unwrap()).unwrap());
        messages.find(|message| message["id"] == 1).expect("Chromium answers")["result"].take()
    }

    fn open(&mut self, url: &str) {
        self.call("Page.navigate", json!({"url": url.trim()}));
    }

    fn evaluate(&mut self, expression: &str) -> String {
        self.call("Runtime.evaluate", json!({"expression": expression}))["result"]["value"]
            .as_str()
            .unwrap_or_default()
            .into()
    }

    /// Waits for the text, and returns all that the page then shows.
    async fn shows(&mut self, text: &str) -> String {
        let what = format!("the page shows {text:?}");
        until(&what, async || Some(self.evaluate("document.body.innerText")).filter(|shown| shown.contains(text))).await
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // It ends, with all its processes, when its pipe does.
        self.child.stdin = None;
        _ = self.child.wait();
    }
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_browser_signs_in_and_sees_new_notes_until_its_actor_is_removed() {
    let (cluster, _, owner) = Cluster::with_vendor().await;
    let (guest, case) = (cluster.enrol("guest").await, owner.create("watched").await);
    let invite = owner.act(&case, json!({"type": "Invite", "object": guest.uri(), "roles": ["vendor"]})).await;
    cluster.manager.client(&guest).act(&case, on("Accept", &invite.id)).await;

    let mut browser = Browser::start();
    browser.open(&cluster.manager.url);
    assert!(!browser.shows("not signed in").await.contains("watched"));
    browser.open(&succeed(&mut guest.cli(&cluster.manager, &["open", "watched", "--print"])));
    browser.shows("Timeline").await;
    let address = browser.evaluate("window.isSamePage = 'yes'; location.href");
    assert!(!address.contains("code="), "{address}");
    owner.act(&case, note(HOSTILE)).await;
    browser.shows("<img src=x onerror=alert(1)>").await;
    assert_eq!(browser.evaluate("window.isSamePage + document.images.length + document.cookie"), "yes0");

    owner.act(&case, on("Remove", &guest.uri())).await;
    owner.act(&case, note("after the removal")).await;
    assert!(!browser.shows("removed").await.contains("after the removal"));
    browser.open(&address);
    assert!(!browser.shows("removed").await.contains("after the removal"));
    browser.call("Network.clearBrowserCookies", json!({}));
    assert!(!browser.shows("not signed in").await.contains("watched"));
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_browser_says_when_its_node_has_gone() {
    let (mut cluster, vendor, client) = Cluster::with_vendor().await;
    let (case, mut browser) = (client.create("watched").await, Browser::start());
    browser.open(&succeed(&mut vendor.cli(&cluster.manager, &["open", &case, "--print"])));
    assert!(!browser.shows("Timeline").await.contains("out of date"));
    cluster.manager.kill();
    assert!(browser.shows("the node does not answer").await.contains("watched"));
}

#[tokio::test]
async fn a_page_shows_a_stamp_from_another_history_and_a_lost_link() {
    let (mut cluster, vendor, direct) = Cluster::with_vendor().await;
    let (chain, replica) = (Chain::with_notes(&direct, 1).await, cluster.replica(&vendor).await);
    let mut split = note("stamped elsewhere");
    split["ledgerPosition"] = serde_json::json!({"logIndex": 1, "entryHash": chain.at(0).hash});
    let tail = position(&direct.submit(&chain.case, &split).await.unwrap().ledger_position);
    let client = replica.client(&vendor);
    client.reaches(&chain.case, tail).await;
    let session = replica.sign_in(&Node::sign_in_link(&client).await.unwrap()).await;
    let page = async || replica.page(&session, &chain.case).await.into_body();
    assert!(page().await.contains("had seen another history") && !page().await.contains("link to the manager is down"));
    cluster.manager.stop().await;
    eventually("the page warns", async || {
        page().await.contains("This may be out of date: the link to the manager is down")
    })
    .await;
}
