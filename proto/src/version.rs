//! The version of the protocol between nodes. Each end of a link or of gossip states its own in a header.

use tonic::metadata::MetadataMap;

const HEADER: &str = "caseledger-protocol";
/// The first with summaries. An end that states none has version 1.
const WITH_SUMMARIES: u32 = 2;

pub fn state_version(headers: &mut MetadataMap) {
    headers.insert(HEADER, WITH_SUMMARIES.into());
}

pub fn takes_summaries(headers: &MetadataMap) -> bool {
    headers.get(HEADER).and_then(|version| version.to_str().ok()?.parse().ok()) >= Some(WITH_SUMMARIES)
}
