//! Lists that are kept encoded, so that a node adds or takes one item at a time. On the wire nothing differs.
//!
//! This bounds memory: a `Struct` can take a hundred times its encoded size, and a message may hold thousands. So the
//! limit on what a message unfolds into applies to each item alone. It is not for speed, and saves only 2% of the
//! processor time of the benchmark's `batched` row.

use caseledger_shared::refusal::Result;
use prost::{
    DecodeError, Message,
    bytes::{Buf, BufMut},
    encoding::{self, DecodeContext, WireType},
};
use tonic::Status;

use crate::fields::{decode_bounded, next_field};

/// The field that holds the list in each of these messages.
const ITEMS: u32 = 1;

/// A `SubmitStreamRequest`, a `ReplayResponse` or a `SyncResponse`.
#[derive(Clone, Debug, Default)]
pub struct Packed(Vec<u8>);

impl Packed {
    /// Starts from the message's other fields, with room for `bytes` of items.
    pub fn new(rest: &impl Message, bytes: usize) -> Self {
        let mut encoded = rest.encode_to_vec();
        encoded.reserve(bytes);
        Self(encoded)
    }

    pub fn push(&mut self, item: &impl Message) {
        encoding::message::encode(ITEMS, item, &mut self.0);
    }

    /// Stop at the first error.
    pub fn items<T: Message + Default>(self) -> impl Iterator<Item = Result<T, Status>> {
        let mut at = 0;
        std::iter::from_fn(move || {
            while at < self.0.len() {
                let mut rest = &self.0[at..];
                let Some((tag, content)) = next_field(&mut rest) else {
                    return Some(Err(Status::invalid_argument("failed to decode Protobuf message")));
                };
                at = self.0.len() - rest.len();
                if let (ITEMS, Some(item)) = (tag, content) {
                    return Some(decode_bounded(item));
                }
            }
            None
        })
    }
}

impl Message for Packed {
    fn encode_raw(&self, out: &mut impl BufMut) {
        out.put_slice(&self.0);
    }

    fn merge(&mut self, bytes: impl Buf) -> Result<(), DecodeError> {
        self.0.put(bytes);
        Ok(())
    }

    /// It is never a field of another message.
    fn merge_field(
        &mut self,
        tag: u32,
        kind: WireType,
        bytes: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        encoding::skip_field(kind, tag, bytes, context)
    }

    fn encoded_len(&self) -> usize {
        self.0.len()
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}
