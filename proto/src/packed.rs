//! The busiest messages, kept encoded. A node adds or takes one item at a time, and so never holds a few thousand
//! small allocations that have long left the processor's cache. On the wire nothing differs.

use prost::{
    DecodeError, Message,
    bytes::{Buf, BufMut},
    encoding::{self, DecodeContext, WireType},
};
use tonic::Status;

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
                    return Some(crate::codec::decode(item));
                }
            }
            None
        })
    }
}

/// Takes a field off the front: its number, and its content if it is a message, a string or bytes.
pub(crate) fn next_field<'a>(bytes: &mut &'a [u8]) -> Option<(u32, Option<&'a [u8]>)> {
    let (tag, kind) = encoding::decode_key(bytes).ok()?;
    if kind != WireType::LengthDelimited {
        return encoding::skip_field(kind, tag, bytes, DecodeContext::default()).ok().map(|()| (tag, None));
    }
    let length = encoding::decode_varint(bytes).ok()?.try_into().ok()?;
    Some((tag, Some(bytes.split_off(..length)?)))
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
