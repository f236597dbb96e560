//! Encoded messages, looked at field by field with no schema.

use caseledger_shared::refusal::Result;
use prost::{
    Message,
    encoding::{self, DecodeContext, WireType},
};
use tonic::Status;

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

/// Takes a field off the front: its number, and its content if it is a message, a string or bytes.
pub(crate) fn next_field<'a>(bytes: &mut &'a [u8]) -> Option<(u32, Option<&'a [u8]>)> {
    let (tag, kind) = encoding::decode_key(bytes).ok()?;
    if kind != WireType::LengthDelimited {
        return encoding::skip_field(kind, tag, bytes, DecodeContext::default()).ok().map(|()| (tag, None));
    }
    let length = encoding::decode_varint(bytes).ok()?.try_into().ok()?;
    Some((tag, Some(bytes.split_off(..length)?)))
}

pub(crate) fn decode<D: Message + Default>(bytes: &[u8]) -> Result<D, Status> {
    D::decode(bytes).map_err(|error| Status::invalid_argument(error.to_string()))
}

/// Like [`decode`], but refuses a message that would unfold into a great deal of memory.
pub(crate) fn decode_bounded<D: Message + Default>(bytes: &[u8]) -> Result<D, Status> {
    let mut parts = 0;
    // Each part takes at least two bytes.
    if bytes.len() > 2 * PARTS_MAX {
        count_parts(bytes, 0, &mut parts);
    }
    if parts > PARTS_MAX { Err(Status::invalid_argument(TOO_MANY_PARTS)) } else { decode(bytes) }
}
