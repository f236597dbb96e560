//! Bearer tokens: JWTs that an actor signs for one audience, so that no node needs a table of them.

use std::{sync::Once, time::Duration};

use jsonwebtoken::{
    Algorithm, DecodingKey, EncodingKey, Header, Validation,
    crypto::{CryptoProvider, JwtSigner, JwtVerifier, KeyUtils},
    errors::ErrorKind,
    signature::{self, Signer, Verifier},
};
use serde::{Deserialize, Serialize};

use super::{
    keys::{PublicKey, SecretKey},
    own::Identity,
};
use crate::{
    chain::{ActorId, Hex, Time},
    refusal,
    refusal::{Refusal, Result},
    require,
};

/// What a token is limited to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Scope {
    /// It has no `scope`.
    #[strum(disabled)]
    Unlimited,
    Read,
    Metrics,
}

/// What a new token is to allow.
pub struct TokenTerms<'a> {
    /// The actors of the nodes that are to accept it.
    pub audience: &'a [ActorId],
    pub lifetime: Duration,
    pub scope: Scope,
}

#[derive(Serialize, Deserialize)]
struct Claims<Audience, Seconds> {
    iss: ActorId,
    aud: Audience,
    exp: Seconds,
    #[serde(skip_serializing_if = "Option::is_none")]
    nbf: Option<Seconds>,
    #[serde(skip_serializing_if = "Option::is_none")]
    scope: Option<String>,
}

/// The library checks the audience, which may be a string or a list. RFC 7519 allows a time to have a fraction.
type ReceivedClaims = Claims<serde::de::IgnoredAny, f64>;

fn time_of(seconds: f64) -> Time {
    // The cast saturates.
    Time((seconds * 1e6) as i64).min(Time::MAX)
}

impl Identity {
    pub fn token(&self, terms: &TokenTerms<'_>, now: Time) -> String {
        install_provider();
        let claims = Claims {
            iss: self.actor().clone(),
            aud: terms.audience,
            exp: (now + terms.lifetime + Duration::from_micros(999_999)).seconds(),
            nbf: None,
            scope: (terms.scope != Scope::Unlimited).then(|| terms.scope.to_string()),
        };
        jsonwebtoken::encode(&Header::new(Algorithm::EdDSA), &claims, &EncodingKey::from_ed_der(&self.key().seed().0))
            .expect("the claims are plain data, and the key is one that the provider takes")
    }
}

/// What a verified token allows, for as long as its key is its actor's and it has not expired.
#[derive(Clone, Debug)]
pub struct Grant {
    pub actor: ActorId,
    pub key: PublicKey,
    pub expires: Time,
    pub scope: Scope,
}

impl Grant {
    /// Who the token claims to be from. That says which key to verify it with, and nothing more.
    pub fn issuer(token: &str) -> Result<ActorId> {
        let claims = jsonwebtoken::dangerous::insecure_decode_claims::<ReceivedClaims>(token);
        claims.map(|claims| claims.iss).map_err(|_| {
            refusal!(BadToken, "the token is not a JWT with `iss`, `aud` and `exp`; make one with `caseledger token`")
        })
    }

    pub fn verify(token: &str, key: PublicKey, audience: &ActorId, now: Time) -> Result<Self> {
        install_provider();
        let mut rules = Validation::new(Algorithm::EdDSA);
        rules.set_audience(&[audience]);
        rules.set_required_spec_claims(&["aud", "exp"]);
        // The library would read its own clock, and allow a minute's leeway.
        rules.validate_exp = false;
        let claims = jsonwebtoken::decode::<ReceivedClaims>(token, &DecodingKey::from_ed_der(&key.0.0), &rules)
            .map_err(|error| explain(error.kind(), audience))?
            .claims;
        require!(claims.nbf.is_none_or(|start| time_of(start) <= now), BadToken, "the token is not valid yet");
        let scope = claims.scope.map_or(Ok(Scope::Unlimited), |scope| scope.parse());
        let scope = scope.map_err(|_| refusal!(BadToken, r#"a token's `scope` is "read" or "metrics""#))?;
        let expires = time_of(claims.exp);
        let grant = Self { actor: claims.iss, key, expires, scope };
        grant.check_expiry(now)?;
        Ok(grant)
    }

    pub fn check_expiry(&self, now: Time) -> Result<()> {
        require!(
            now < self.expires,
            TokenExpired,
            "the token has expired; make a new one with `caseledger token`. It ended at {}, and it is {now} here",
            self.expires
        );
        Ok(())
    }

    pub fn check_may_write(&self) -> Result<()> {
        require!(
            self.scope == Scope::Unlimited,
            ReadOnlyToken,
            "this token is read-only; make one without `--read-only`"
        );
        Ok(())
    }
}

fn explain(error: &ErrorKind, audience: &ActorId) -> Refusal {
    match error {
        ErrorKind::InvalidAudience => {
            refusal!(BadToken, "the token is for another audience; this node takes `--audience {audience}`")
        }
        ErrorKind::InvalidSignature => refusal!(
            BadToken,
            "the token is not signed with its actor's current key; after a rotation, make a new token, and make sure \
             that this node has the new manifest"
        ),
        _ => refusal!(BadToken, "the token is not an EdDSA JWT with `iss`, `aud` and `exp`; use `caseledger token`"),
    }
}

/// Gives the library our strict Ed25519 over raw keys, in place of providers that would bring RSA with them.
fn install_provider() {
    static PROVIDER: CryptoProvider = CryptoProvider {
        signer_factory: |_, key| Ok(Box::new(SecretKey::from_seed(raw(key.as_bytes())?))),
        verifier_factory: |_, key| Ok(Box::new(PublicKey(Hex(raw(key.try_get_as_bytes()?)?)))),
        key_utils: KeyUtils::new_unimplemented(),
    };
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| _ = PROVIDER.install_default());
}

fn raw(key: &[u8]) -> jsonwebtoken::errors::Result<[u8; 32]> {
    key.try_into().map_err(|_| ErrorKind::InvalidEddsaKey.into())
}

impl Signer<Vec<u8>> for SecretKey {
    fn try_sign(&self, message: &[u8]) -> Result<Vec<u8>, signature::Error> {
        Ok(self.sign(message).0.to_vec())
    }
}

impl JwtSigner for SecretKey {
    fn algorithm(&self) -> Algorithm {
        Algorithm::EdDSA
    }
}

impl Verifier<Vec<u8>> for PublicKey {
    fn verify(&self, message: &[u8], signature: &Vec<u8>) -> Result<(), signature::Error> {
        let verifies = signature[..].try_into().is_ok_and(|signature| self.verifies(message, &Hex(signature)));
        verifies.then_some(()).ok_or_else(signature::Error::new)
    }
}

impl JwtVerifier for PublicKey {
    fn algorithm(&self) -> Algorithm {
        Algorithm::EdDSA
    }
}
