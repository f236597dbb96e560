//! The acts that every system is given: about 1 KiB of varied JSON, not in canonical order.

use std::sync::{
    LazyLock,
    atomic::{AtomicU64, Ordering},
};

use fastrand::Rng;

const WORDS: &str = "heap overflow in the parser when a crafted chunk is read before its length has been checked; \
    fixed upstream, backport pending for older branches. Réproduit on arm64 and x86 with \\\"default\\\" flags\\n";

fn sentence(random: &mut Rng, bytes: usize) -> String {
    let (words, mut text) = (WORDS.split(' ').collect::<Vec<_>>(), String::new());
    while text.len() < bytes {
        text.extend([words[random.usize(..words.len())], " "]);
    }
    text
}

fn object(random: &mut Rng) -> String {
    let product = |random: &mut Rng| {
        let (vendor, major, minor, is_fixed) = (random.u16(..), random.u8(..20), random.u8(..), random.bool());
        format!(
            r#"{{"vendor":"vendor-{vendor}","product":"libexample","versions":["{major}.{minor}","{major}.0"],"fixed":{is_fixed}}}"#
        )
    };
    let products = [product(random), product(random), product(random)].join(",");
    let (name, length) = (sentence(random, 40), random.usize(150..330));
    let (content, score, cwe, number) =
        (sentence(random, length), f64::from(random.u8(..100)) / 10.0, random.u16(..1400), random.u32(..99_999));
    format!(
        r#"{{"type":"Note","name":"{name}","content":"{content}","severity":{{"vector":"CVSS:3.1/AV:N/AC:L/PR:N/UI:R/S:U/C:H/I:H/A:H","score":{score},"cwe":{cwe}}},"affected":[{products}],"tag":["CVE-2027-{number}","memory-safety"],"inReplyTo":null}}"#
    )
}

static OBJECTS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let mut random = Rng::with_seed(1);
    (0..4096).map(|_| object(&mut random)).collect()
});

/// A stamp as long as a real one, for the systems that have none.
pub const ANY_STAMP: &str =
    r#"{"entryHash":"f09b79ec9013551751a903a361bf0358df5739b769a2f5e908a4d98bd51ed483","logIndex":100}"#;

/// The next act, which has an id of its own. Without a stamp, a replica adds one.
pub fn act(stamp: Option<&str>, object: Option<&str>) -> String {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    let object = object.unwrap_or_else(|| &OBJECTS[number as usize % OBJECTS.len()]);
    let id = uuid::Uuid::from_u64_pair(number.wrapping_mul(0x9e37_79b9_7f4a_7c15), number);
    let (member, stamp) = stamp.map_or(("", ""), |stamp| (r#","ledgerPosition":"#, stamp));
    let mut buffer = uuid::Uuid::encode_buffer();
    [r#"{"type":"Add","id":""#, id.urn().encode_lower(&mut buffer), r#"","object":"#, object, member, stamp, "}"]
        .concat()
}
