//! Prost's codec, except that a message which does not decode is its sender's fault, not an internal error, and that a
//! small message cannot unfold into a great deal of memory.

use std::{any::TypeId, marker::PhantomData};

use caseledger_shared::{case::ACTIVITY_BYTES_MAX, refusal::Result};
use prost::{Message, bytes::Buf};
use tonic::{
    Status,
    codec::{DecodeBuf, Decoder},
};
use tonic_prost::ProstEncoder;

use crate::{
    fields::{decode, decode_bounded},
    packed::Packed,
};

/// An activity within its limit may be twice as long with white space, or as a `Struct`.
pub const MESSAGE_BYTES_MAX: usize = 8 << 20;
const _: () = assert!(2 * ACTIVITY_BYTES_MAX <= MESSAGE_BYTES_MAX);

/// For a caller, which has asked for whatever it decodes.
pub type ClientCodec<E, D> = Codec<E, D, false>;
/// For a node, which decodes what others choose to send.
pub type NodeCodec<E, D> = Codec<E, D, true>;

/// Encodes `E` and decodes `D`.
pub struct Codec<E, D, const IS_BOUNDED: bool>(PhantomData<(E, D)>);

impl<E, D, const IS_BOUNDED: bool> Default for Codec<E, D, IS_BOUNDED> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<E: Message + 'static, D: Message + Default + 'static, const IS_BOUNDED: bool> tonic::codec::Codec
    for Codec<E, D, IS_BOUNDED>
{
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

impl<E, D: Message + Default + 'static, const IS_BOUNDED: bool> Decoder for Codec<E, D, IS_BOUNDED> {
    type Item = D;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<D>, Status> {
        // Tonic's buffer is in one piece.
        let message = if IS_BOUNDED { decode_at_node(buffer.chunk()) } else { decode(buffer.chunk()) };
        buffer.advance(buffer.remaining());
        message.map(Some)
    }
}

/// Decodes one message as [`NodeCodec`] does.
pub fn decode_at_node<D: Message + Default + 'static>(bytes: &[u8]) -> Result<D, Status> {
    // A packed message is only copied here. Its items are bounded one by one, as they are taken.
    if TypeId::of::<D>() == TypeId::of::<Packed>() { decode(bytes) } else { decode_bounded(bytes) }
}
