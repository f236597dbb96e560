//! Head tokens: how a replica proves that the manager's log once reached further than it does now.
//!
//! A token names the log's last durable batch. That is encrypted, under a random nonce, so that a replica learns
//! nothing of other cases from it. The key belongs to an *epoch*, which the log records. A log that has lost the key
//! cannot read the token, so the epoch's id is also signed, once, with the manager's signing key.
//!
//! | Bytes | Value |
//! |---|---|
//! | 16 | The epoch's id |
//! | 64 | The manager's signature on that id |
//! | 12 | The nonce |
//! | 40 | The batch's place and header, under AES-256-GCM-SIV |
//!
//! An epoch is *retired* as soon as one of its tokens proves a loss. So it can start only one recovery.

use std::sync::Arc;

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, Nonce, UnboundKey};
use caseledger_ledger::{CaseStore, schema::Key};
use caseledger_shared::{
    chain::{Hash, Hex},
    identity::{Identity, PublicKey, Signature},
    messages::HeadToken,
    refusal::Result,
};
use caseledger_store::{BatchHeader, LogOffset};
use serde::{Deserialize, Serialize};

const DOMAIN: &[u8] = b"caseledger/epoch/v1\n";

type EpochId = Hex<16>;

#[derive(Clone, Serialize, Deserialize)]
struct Epoch {
    id: EpochId,
    key: Hex<32>,
}

impl Epoch {
    fn cipher(&self) -> LessSafeKey {
        LessSafeKey::new(UnboundKey::new(&AES_256_GCM_SIV, &self.key.0).expect("the key has 32 bytes"))
    }

    /// The batch that a token of this epoch names, unless the token is forged.
    fn decrypt(&self, nonce_and_batch: &[u8]) -> Option<BatchHeader> {
        let (nonce, encrypted) = nonce_and_batch.split_first_chunk()?;
        let mut bytes = encrypted.to_vec();
        let plain = self.cipher().open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), &mut bytes).ok()?;
        let (place, header) = plain.split_first_chunk()?;
        Some(BatchHeader { at: LogOffset(u64::from_le_bytes(*place)), bytes: header.try_into().ok()? })
    }
}

fn signed_bytes(id: &EpochId) -> Vec<u8> {
    [DOMAIN, id.digits().as_bytes()].concat()
}

/// What a token says of the log. Of several, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// It is forged, or its epoch is retired.
    Nothing,
    /// The log has all that it had when the token was made.
    Held,
    Lost,
}

/// What every token of one epoch has in common, while the manager keeps its signing key.
struct Issuer {
    id: EpochId,
    cipher: LessSafeKey,
    signing_key: PublicKey,
    signature: Signature,
}

/// A token that lacks only its batch. That is known once the messages that go with it are durable.
pub struct BlankToken {
    issuer: Arc<Issuer>,
    nonce: [u8; 12],
}

impl BlankToken {
    pub fn fill(self, last_durable: BatchHeader) -> HeadToken {
        let Issuer { id, cipher, signature, .. } = &*self.issuer;
        let mut batch = [&last_durable.at.0.to_le_bytes()[..], &last_durable.bytes].concat();
        cipher
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(self.nonce), Aad::empty(), &mut batch)
            .expect("24 bytes are within the cipher's limit");
        HeadToken([&id.0[..], &signature.0, &self.nonce, &batch].concat())
    }
}

pub struct HeadTokens {
    /// None from when an epoch is retired until the manager serves again.
    epoch: Option<Epoch>,
    issuer: Option<Arc<Issuer>>,
    /// Secret, and different at each start. Epochs and nonces are drawn from it, so that a simulation repeats.
    entropy: [u8; 32],
    draws: u64,
}

fn current_epoch(store: &CaseStore) -> Result<Option<Epoch>> {
    let Some(epoch) = store.get::<Epoch>(Key::TokenEpoch)? else { return Ok(None) };
    Ok(store.get::<bool>(Key::RetiredEpoch(epoch.id))?.is_none().then_some(epoch))
}

/// The metadata record that retires the log's epoch, for a log whose batches are about to change their places.
pub fn epoch_retirement(store: &CaseStore) -> Result<Option<(Key<'static>, serde_json::Value)>> {
    Ok(current_epoch(store)?.map(|epoch| (Key::RetiredEpoch(epoch.id), true.into())))
}

impl HeadTokens {
    pub fn load(store: &CaseStore, entropy: [u8; 32]) -> Result<Self> {
        Ok(Self { epoch: current_epoch(store)?, issuer: None, entropy, draws: 0 })
    }

    /// Follows an epoch that another manager has begun or retired.
    pub fn absorb(&mut self, store: &CaseStore) -> Result<()> {
        self.epoch = current_epoch(store)?;
        Ok(())
    }

    fn draw<const N: usize>(&mut self) -> [u8; N] {
        self.draws += 1;
        let random = Hash::of(&[&self.entropy, &self.draws.to_le_bytes()]);
        std::array::from_fn(|place| random.0[place])
    }

    pub fn begin_epoch_if_none(&mut self, store: &mut CaseStore) {
        if self.epoch.is_none() {
            let epoch = Epoch { id: Hex(self.draw()), key: Hex(self.draw()) };
            store.put(Key::TokenEpoch, &epoch);
            self.epoch = Some(epoch);
        }
    }

    pub fn blank(&mut self, identity: &Identity) -> Option<BlankToken> {
        let (epoch, signing_key) = (self.epoch.as_ref()?, identity.key().public());
        self.issuer.take_if(|issuer| (issuer.id, issuer.signing_key) != (epoch.id, signing_key));
        let issuer = self.issuer.get_or_insert_with(|| {
            let signature = identity.key().sign(&signed_bytes(&epoch.id));
            Arc::new(Issuer { id: epoch.id, cipher: epoch.cipher(), signing_key, signature })
        });
        Some(BlankToken { issuer: issuer.clone(), nonce: self.draw() })
    }

    /// A token that proves a loss retires its epoch.
    pub fn judge(&mut self, store: &mut CaseStore, identity: &Identity, token: &HeadToken) -> Result<Verdict> {
        let Some((id, rest)) = token.0.split_first_chunk() else { return Ok(Verdict::Nothing) };
        let Some((signature, nonce_and_batch)) = rest.split_first_chunk() else { return Ok(Verdict::Nothing) };
        let id = Hex(*id);
        let is_lost = match self.epoch.as_ref().filter(|epoch| epoch.id == id) {
            Some(epoch) => match epoch.decrypt(nonce_and_batch) {
                Some(batch) if store.holds_batch(batch)? => return Ok(Verdict::Held),
                batch => batch.is_some(),
            },
            // Only the present key counts. Whoever had stolen an earlier one could make up epochs without end.
            None => {
                store.get::<bool>(Key::RetiredEpoch(id))?.is_none()
                    && identity.key().public().verifies(&signed_bytes(&id), &Hex(*signature))
            }
        };
        if !is_lost {
            return Ok(Verdict::Nothing);
        }
        store.put(Key::RetiredEpoch(id), &true);
        self.epoch.take_if(|epoch| epoch.id == id);
        Ok(Verdict::Lost)
    }
}
