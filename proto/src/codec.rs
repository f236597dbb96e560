//! Prost's codec, except that a message which does not decode is its sender's fault, not an internal error, and that a
//! small message cannot unfold into a great deal of memory.

use std::marker::PhantomData;

use prost::{Message, bytes::Buf};
use tonic::{
    Status,
    codec::{DecodeBuf, Decoder},
};
use tonic_prost::ProstEncoder;

use crate::packed::next_field;

/// An empty object takes six bytes in a `Struct`, and six hundred once decoded. This allows about 100,000 values.
const PARTS_MAX: usize = 400_000;
/// Prost goes no deeper.
const DEPTH_MAX: usize = 100;
pub const TOO_MANY_PARTS: &str = "too many parts";

/// At least as many as decoding would allocate. With no schema to go by, whatever reads as a message counts as one.
fn count_parts(mut bytes: &[u8], depth: usize, count: &mut usize) {
    while *count <= PARTS_MAX
        && depth <= DEPTH_MAX
        && let Some((_, content)) = next_field(&mut bytes)
    {
        if let Some(content) = content {
            *count += 1;
            count_parts(content, depth + 1, count);
        }
    }
}

pub(crate) fn decode<D: Message + Default>(bytes: &[u8]) -> Result<D, Status> {
    // A caller has asked for its response, and a packed message is decoded item by item.
    let (is_exempt, mut parts) = (|name: &str| name.ends_with("Response") || name.ends_with("Packed"), 0);
    if bytes.len() > 2 * PARTS_MAX && !is_exempt(std::any::type_name::<D>()) {
        count_parts(bytes, 0, &mut parts);
    }
    if parts > PARTS_MAX {
        return Err(Status::invalid_argument(TOO_MANY_PARTS));
    }
    D::decode(bytes).map_err(|error| Status::invalid_argument(error.to_string()))
}

/// Encodes `E` and decodes `D`.
pub struct Codec<E, D>(PhantomData<(E, D)>);

impl<E, D> Default for Codec<E, D> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<E: Message + 'static, D: Message + Default + 'static> tonic::codec::Codec for Codec<E, D> {
    type Encode = E;
    type Decode = D;
    type Encoder = ProstEncoder<E>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::default()
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<E, D: Message + Default> Decoder for Codec<E, D> {
    type Item = D;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<D>, Status> {
        // Tonic's buffer is in one piece.
        let message = decode(buffer.chunk());
        buffer.advance(buffer.remaining());
        message.map(Some)
    }
}
