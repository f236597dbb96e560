//! Signing a browser in: a code that works once becomes a cookie, which stands for the token that asked for the code.

use std::time::Duration;

use axum::http::{HeaderMap, header::COOKIE};
use caseledger_client::system::random;
use caseledger_shared::{
    chain::{Hash, Hex, Now},
    identity::{Grant, Scope},
    refusal,
    refusal::{Refusal, Result},
};
use quick_cache::sync::Cache;

const CODE_LIFETIME: Duration = Duration::from_secs(60);

/// Both are looked up by hash, so that the time a lookup takes says nothing of a secret.
pub struct Sessions {
    codes: Cache<Hash, (Grant, Duration)>,
    signed_in: Cache<Hash, Grant>,
}

impl Default for Sessions {
    fn default() -> Self {
        Self { codes: Cache::new(1024), signed_in: Cache::new(4096) }
    }
}

pub(crate) fn signed_out() -> Refusal {
    refusal!(BadToken, "You are not signed in. `caseledger open` gives a link that works once, within a minute.")
}

impl Sessions {
    pub fn issue_code(&self, grant: Grant, now: Now) -> String {
        let code = Hex::<32>(random()).to_string();
        self.codes
            .insert(Hash::of(&[code.as_bytes()]), (Grant { scope: Scope::Read, ..grant }, now.uptime + CODE_LIFETIME));
        code
    }

    /// Returns the session's part of the path, and its cookie.
    pub(crate) fn redeem(&self, code: &str, now: Now) -> Result<(String, String)> {
        let issued = self.codes.remove(&Hash::of(&[code.as_bytes()])).map(|(_, issued)| issued);
        let (grant, _) = issued.filter(|(_, until)| now.uptime < *until).ok_or_else(signed_out)?;
        let (scope, secret) = (Hex::<8>(random()).to_string(), Hex::<32>(random()).to_string());
        self.signed_in.insert(Hash::of(&[scope.as_bytes(), b"/", secret.as_bytes()]), grant);
        Ok((scope, secret))
    }

    pub(crate) fn find(&self, scope: &str, headers: &HeaderMap) -> Result<Grant> {
        let cookies = headers
            .get_all(COOKIE)
            .iter()
            .filter_map(|header| header.to_str().ok())
            .flat_map(|header| header.split(';'));
        let mut secrets = cookies.filter_map(|cookie| cookie.trim().strip_prefix("session="));
        secrets
            .find_map(|secret| self.signed_in.get(&Hash::of(&[scope.as_bytes(), b"/", secret.as_bytes()])))
            .ok_or_else(signed_out)
    }
}
