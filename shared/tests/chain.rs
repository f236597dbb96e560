//! The canonical form and the two hashes.

use caseledger_shared::{
    chain::{EntryFields, Seed, Time},
    json::{Canonical, Json},
};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::Value;

/// The values are those of Vultron's own examples.
#[test]
fn the_hashes_are_vultrons() {
    let seed = Seed {
        case: "urn:uuid:e54656f1-e9c8-4ec5-9a69-6cbf725e510a".parse().unwrap(),
        published: "2026-06-01T19:12:00.000000+00:00".parse().unwrap(),
        owner: "https://vultron.example/organizations/vendorco".parse().unwrap(),
    };
    assert_eq!(seed.genesis().hash.to_string(), "41ebcb1d996477859b8fec00382f75af72401ede0814022bab3f0d54f1b25e0d");
    let id = "https://vultron.example/activities/00000000-0000-0000-0000-000000000001";
    let fields = EntryFields {
        case: seed.case,
        index: 0,
        object_id: id.into(),
        semantic_type: "create_case".into(),
        received_at: "2024-01-01T12:00:00.000000+00:00".parse().unwrap(),
        previous: seed.genesis().hash,
        payload: Canonical::of(&serde_json::json!({"id": id})).unwrap(),
    };
    assert_eq!(
        fields.seal().position().hash.to_string(),
        "f09b79ec9013551751a903a361bf0358df5739b769a2f5e908a4d98bd51ed483"
    );
}

#[test]
fn a_hashed_time_has_one_spelling() {
    for other in ["2026-06-01T19:12:00.000000Z", "2026-06-01T19:12:00+00:00", "2026-06-01T21:12:00.000000+02:00"] {
        assert!(other.parse::<Time>().is_err());
        assert_eq!(Time::from_rfc3339(other).unwrap().to_string(), "2026-06-01T19:12:00.000000+00:00");
    }
}

/// Text that is rich in what makes names sort, and strings escape, unusually.
fn text() -> impl Strategy<Value = String> {
    let awkward = proptest::sample::select(vec![
        'a', 'b', '!', '"', '\\', '/', '\n', '\u{1}', '\u{7f}', 'é', '\u{d7ff}', '\u{e000}', '\u{ffff}', '😀',
    ]);
    proptest::collection::vec(prop_oneof![4 => awkward, 1 => any::<char>()], 0..12).prop_map(String::from_iter)
}

fn value() -> impl Strategy<Value = Value> {
    let exact = -9_007_199_254_740_991_i64..=9_007_199_254_740_991;
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        (exact, 0..53).prop_map(|(number, shift)| Value::from(number >> shift)),
        any::<f64>().prop_map(|number| Value::from(number % 1e15)),
        text().prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 60, 6, |inner| {
        let members = proptest::collection::vec((text(), inner.clone()), 0..8)
            .prop_map(|members| Value::Object(members.into_iter().collect()));
        prop_oneof![1 => proptest::collection::vec(inner, 0..5).prop_map(Value::from), 2 => members]
    })
}

/// The same value, with its members reversed, white space added and its strings escaped throughout.
fn respell(value: &Value) -> String {
    let string =
        |text: &str| format!("\"{}\"", text.encode_utf16().map(|unit| format!("\\u{unit:04X}")).collect::<String>());
    match value {
        Value::String(text) => string(text),
        Value::Number(number) => format!("{:E}", number.as_f64().unwrap()),
        Value::Array(items) => format!("[ {} ]", items.iter().map(respell).collect::<Vec<_>>().join("\t,\r\n")),
        Value::Object(members) => {
            format!(
                "{{\n{}}}",
                members
                    .iter()
                    .rev()
                    .map(|(name, value)| format!("{} : {}", string(name), respell(value)))
                    .collect::<Vec<_>>()
                    .join(" , ")
            )
        }
        _ => value.to_string(),
    }
}

fn rebuild(json: Json<'_>) -> Value {
    match (json.object(), json.array(), json.string()) {
        (Some(object), ..) => {
            Value::Object(object.members().map(|(name, value)| (name.into(), rebuild(value))).collect())
        }
        (_, Some(items), _) => items.map(rebuild).collect(),
        (.., Some(text)) => text.into(),
        _ => serde_json::from_str(json.text()).unwrap(),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(8785), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_canonical_form_is_the_librarys_however_a_value_is_spelled(value in value()) {
        let expected = serde_json_canonicalizer::to_string(&value).unwrap();
        for text in [value.to_string(), respell(&value), expected.clone()] {
            prop_assert_eq!(&Canonical::parse(&text).unwrap().into_string(), &expected);
        }
        prop_assert_eq!(serde_json_canonicalizer::to_string(&rebuild(Canonical::parse(&expected).unwrap().json())).unwrap(), expected);
    }

    #[test]
    fn what_is_not_json_is_refused(value in value(), place: prop::sample::Index, inserted in "[\"\\\\,:{}\\[\\]0eE.u+ \n-]?", removed in 0..3_usize) {
        let mut characters: Vec<char> = value.to_string().chars().collect();
        let place = place.index(characters.len());
        characters.splice(place..characters.len().min(place + removed), inserted.chars());
        let text = String::from_iter(characters);
        match (Canonical::parse_rounding(&text), serde_json::from_str::<Value>(&text)) {
            (Ok(ours), Ok(theirs)) => prop_assert_eq!(ours.into_string(), serde_json_canonicalizer::to_string(&theirs).unwrap()),
            (Err(refusal), Ok(_)) => prop_assert!(refusal.message.contains("is repeated"), "{}", refusal),
            (ours, Err(_)) => prop_assert!(ours.is_err()),
        }
    }
}
