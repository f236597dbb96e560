//! Whatever is admitted comes back equal, and verifies, through every command.

use std::fs;

use caseledger_tests::*;
use fastrand::Rng;
use serde_json::{Value, json};

/// Names and texts that some parser, or some line of an export, gives a meaning of its own.
const WORDS: [&str; 12] = [
    "$serde_json::private::RawValue",
    "$serde_json::private::Number",
    "__proto__",
    "type",
    "payloadSnapshot",
    "",
    "\0",
    "\"\\/\n",
    "\u{7f}\u{2028}\u{202e}",
    "\u{1f600}",
    "\u{fb33}",
    "1e400",
];

fn random_value(random: &mut Rng, depth: usize) -> Value {
    let count = random.usize(..4);
    match random.u8(..if depth == 0 { 4 } else { 8 }) {
        0 => random.choice([json!(null), json!(true), json!(1e-7), json!(0.1), json!(5e-324)]).unwrap(),
        1 => json!(random.i64(1 - (1 << 53)..1 << 53)),
        2 => json!(random.f64()),
        3 => json!(random.choice(WORDS)),
        4 => (0..count).map(|_| random_value(random, depth - 1)).collect(),
        _ => (0..count).map(|_| (random.choice(WORDS).unwrap(), random_value(random, depth - 1))).collect(),
    }
}

/// The command escapes these in JSON, so that a terminal does not obey them.
fn as_shown(value: &Value) -> String {
    let canonical = serde_json_canonicalizer::to_string(value).unwrap();
    canonical.replace('\u{7f}', "\\u007f").replace('\u{2028}', "\\u2028").replace('\u{202e}', "\\u202e")
}

#[tokio::test]
async fn any_json_comes_back_equal_and_its_export_verifies() {
    let (cluster, vendor, client) = Cluster::with_vendor().await;
    let (replica, case) = (cluster.replica(&vendor).await, client.create("values").await);
    let (file, mut random) = (cluster.root.path().join("value.json"), Rng::with_seed(16));
    let mut values: Vec<_> = WORDS.iter().map(|word| json!({*word: "1"})).collect();
    values.push((0..27).fold(json!([]), |inner, _| json!([inner])));
    values.extend((0..24).map(|_| json!([random_value(&mut random, 4), random_value(&mut random, 4)])));
    for (number, value) in values.iter().enumerate() {
        let (sent, words) = match number % 2 {
            0 => (add(json!({"type": "Note", "content": value})), &["submit", &case][..]),
            _ => (value.clone(), &["attach", &case, "--as-json"][..]),
        };
        fs::write(&file, format!("{sent:#}")).unwrap();
        succeed(vendor.cli(&cluster.manager, words).arg(&file));
    }
    replica.client(&vendor).validated(&case, client.tail(&case).await).await;

    let run = |words: &[&str]| succeed(&mut vendor.cli(&replica, words));
    let (log, export) = (run(&["log", &case, "--json"]), run(&["export", &case]));
    for (index, value) in (1..).zip(&values) {
        assert_eq!(run(&["get", &case, &index.to_string()]).trim_end_matches('\n'), as_shown(value));
        assert!(log.split('\n').nth(index).unwrap().contains(&format!(r#""content":{}"#, as_shown(value))), "{value}");
    }
    fs::write(&file, export).unwrap();
    succeed(command(program("caseledger")).arg("verify").arg(&file).args(["--pin", &cluster.operator.manifest_path()]));
}

#[tokio::test]
async fn a_file_is_measured_and_read_as_the_act_that_it_becomes() {
    let (cluster, vendor, client) = Cluster::with_vendor().await;
    let (case, file) = (client.create("files").await, cluster.root.path().join("saved"));
    let with_file = |bytes: &[u8], words: &[&str]| {
        fs::write(&file, bytes).unwrap();
        let mut command = vendor.cli(&cluster.manager, words);
        command.arg(&file);
        command
    };
    let get = |index| succeed(&mut vendor.cli(&cluster.manager, &["get", &case, index]));
    succeed(&mut with_file(format!("[1,{}2]", " ".repeat(9 << 20)).as_bytes(), &["attach", &case, "--as-json"]));
    assert_eq!(get("1"), "[1,2]\n");
    succeed(&mut with_file(b"\r\rOverflow\rin the parser\r", &["report", &case, "--file"]));
    assert_eq!(
        (client.case(&case).await.reports[0].name.as_str(), get("2").as_str()),
        ("Overflow", "Overflow\nin the parser\n")
    );
    client.act(&case, add(json!({"type": "Document", "encoding": "base64", "content": "aGVs\r\nbG8="}))).await;
    assert_eq!(get("3"), "hello");
    assert!(fail(&mut with_file(b"h\0i\0", &["note", &case, "--file"])).1.contains("save it as UTF-8"));
    assert!(fail(&mut with_file(b"caf\xe9", &["note", &case, "--file"])).1.contains("save it as UTF-8"));
    assert!(fail(&mut with_file(b"null", &["attach", &case, "--as-json"])).1.contains("leave out --as-json"));
    for end in ["17:00:00", "3m"] {
        let (code, said) = fail(&mut vendor.cli(&cluster.manager, &["embargo", "propose", &case, end]));
        assert!(code == 2 && said.contains("ambiguous"), "{said}");
    }
}
