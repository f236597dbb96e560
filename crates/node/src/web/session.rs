//! Signing a browser in: a code that works once becomes a cookie, which stands for the token that asked for the code.
//!
//! Neither is stored. Each carries a MAC under a key that comes from the node's signing key, so all the nodes of one
//! actor honour it, whichever a balancer picks. Each node remembers only the codes that it has taken in the last
//! minute.

use std::{collections::BTreeSet, time::Duration};

use aws_lc_rs::hmac;
use axum::http::{HeaderMap, header::COOKIE};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use caseledger_client::system::random;
use caseledger_ledger::Core;
use caseledger_shared::{
    chain::{ActorId, Hex, Time},
    identity::{Grant, PublicKey, Scope},
    refusal,
    refusal::{Refusal, Result},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::runtime::Node;

const CODE_LIFETIME: Duration = Duration::from_secs(60);
/// Bounds the memory of codes that have been taken.
const CODES_A_MINUTE_MAX: usize = 100_000;

/// What a code and a cookie hold.
#[derive(Serialize, Deserialize)]
struct SignIn {
    actor: ActorId,
    key: PublicKey,
    expires: Time,
    issued: Time,
    /// Random. It is the session's part of each page's path.
    scope: String,
}

#[derive(Clone, Copy)]
enum Form {
    Code,
    Cookie,
}

fn mac_key<C: Core>(node: &Node<C>, form: Form) -> hmac::Key {
    let seed = node.peek(|core, _| core.ledger().keys.identity().key().seed());
    let label = match form {
        Form::Code => "caseledger sign-in code",
        Form::Cookie => "caseledger sign-in cookie",
    };
    let derived = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &seed.0), label.as_bytes());
    hmac::Key::new(hmac::HMAC_SHA256, derived.as_ref())
}

impl SignIn {
    fn seal<C: Core>(&self, node: &Node<C>, form: Form) -> String {
        let json = serde_json::to_vec(self).expect("it is plain data");
        BASE64.encode([hmac::sign(&mac_key(node, form), &json).as_ref(), &json].concat())
    }

    fn open<C: Core>(node: &Node<C>, form: Form, sealed: &str) -> Option<Self> {
        let bytes = BASE64.decode(sealed).ok()?;
        let (mac, json) = bytes.split_first_chunk::<32>()?;
        hmac::verify(&mac_key(node, form), json, mac).ok()?;
        serde_json::from_slice(json).ok()
    }
}

pub(crate) fn signed_out() -> Refusal {
    refusal!(BadToken, "You are not signed in. `caseledger open` gives a link that works once, within a minute.")
}

pub(crate) fn issue_code<C: Core>(node: &Node<C>, Grant { actor, key, expires, .. }: Grant) -> String {
    SignIn { actor, key, expires, issued: node.time(), scope: Hex::<8>(random()).to_string() }.seal(node, Form::Code)
}

/// What the request's cookie allows under this part of the path. Check that the grant still counts.
pub(super) fn find_grant<C: Core>(node: &Node<C>, scope: &str, headers: &HeaderMap) -> Result<Grant> {
    let cookies =
        headers.get_all(COOKIE).iter().filter_map(|header| header.to_str().ok()).flat_map(|header| header.split(';'));
    let sealed = cookies.filter_map(|cookie| cookie.trim().strip_prefix("session="));
    let found = sealed.filter_map(|sealed| SignIn::open(node, Form::Cookie, sealed)).find(|found| found.scope == scope);
    let SignIn { actor, key, expires, .. } = found.ok_or_else(signed_out)?;
    Ok(Grant { actor, key, expires, scope: Scope::Read })
}

pub(crate) struct UsedCodes {
    /// A code from before then may have been taken by the last process.
    started: Time,
    taken: Mutex<BTreeSet<(Time, String)>>,
}

impl UsedCodes {
    pub fn new(started: Time) -> Self {
        Self { started, taken: Mutex::default() }
    }

    /// Returns the session's part of the path, and its cookie.
    pub(super) fn redeem<C: Core>(&self, node: &Node<C>, code: &str) -> Result<(String, String)> {
        let sign_in = SignIn::open(node, Form::Code, code).ok_or_else(signed_out)?;
        let cookie = sign_in.seal(node, Form::Cookie);
        let now = node.time();
        let has_run_out = |issued: Time| issued + CODE_LIFETIME <= now;
        let mut taken = self.taken.lock();
        while taken.first().is_some_and(|(issued, _)| has_run_out(*issued)) {
            taken.pop_first();
        }
        let is_fresh = !has_run_out(sign_in.issued) && sign_in.issued >= self.started;
        if !is_fresh || taken.len() >= CODES_A_MINUTE_MAX || !taken.insert((sign_in.issued, sign_in.scope.clone())) {
            return Err(signed_out());
        }
        Ok((sign_in.scope, cookie))
    }
}
