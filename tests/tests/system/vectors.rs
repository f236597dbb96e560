//! Agreement with what others have published, and with a checker that shares no code with this project.

use std::{fs, io::Write, process::Stdio};

use caseledger_shared::{json::Canonical, refusal::Result};
use caseledger_tests::*;
use serde_json::{Value, json};

fn read_json(path: &str) -> Value {
    serde_json::from_str(&fs::read_to_string(test_data(path)).unwrap()).unwrap()
}

#[test]
#[ignore = "needs CASELEDGER_TEST_DATA"]
fn the_rfc_8785_vectors_reproduce() {
    let names: Vec<_> =
        fs::read_dir(test_data("rfc8785/input")).unwrap().map(|file| file.unwrap().file_name()).collect();
    assert_eq!(names.len(), 6);
    for name in names {
        let [input, output] = ["rfc8785/input", "rfc8785/output"]
            .map(|folder| fs::read_to_string(test_data(folder).join(&name)).unwrap());
        assert_eq!(Canonical::parse_rounding(&input).unwrap().as_str(), output);
        match Canonical::parse(&input) {
            Ok(admitted) => assert!(name != "values.json" && admitted.as_str() == output),
            Err(refusal) => assert!(name == "values.json" && refusal.message.contains("1E30"), "{refusal}"),
        }
    }
}

/// Calls a node as a person would: no .proto file, and JSON both ways.
fn grpcurl(node: &Node, org: &Org, call: &str, request: &Value) -> String {
    let mut child = command("grpcurl")
        .args(["-plaintext", "-H", &format!("authorization: Bearer {}", org.token(&node.actor)), "-d", "@"])
        .args([node.port.address().to_string(), format!("caseledger.v1.{call}")])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(request.to_string().as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
#[ignore = "needs grpcurl, CASELEDGER_TEST_DATA and CASELEDGER_TEST_CHECKER"]
async fn an_independent_checker_accepts_a_replicas_chain_of_real_documents() {
    let (cluster, vendor, direct) = Cluster::with_vendor().await;
    let (writer, reader) = (cluster.replica(&vendor).await, cluster.replica(&vendor).await);
    let case = writer.client(&vendor).create("documents").await;
    let activities = fs::read_to_string(test_data("vultron/demo-activities.jsonl")).unwrap();
    let mut documents: Vec<Value> = activities.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    documents.extend(["csaf/icsa-23-033-01.json", "csaf/icsa-23-348-10.json"].map(read_json));
    documents.push(json!("déjà vu, 脆弱性, 🛡️👩‍💻, \u{0}\u{1}\t\n\u{1b}\u{7f}\u{80}\u{2028}"));
    let acts: Vec<_> = documents
        .iter()
        .map(|content| json!({"case_id": case, "activity": add(json!({"type": "Document", "content": content}))}))
        .collect();
    assert!(!grpcurl(&writer, &vendor, "Ledger/SubmitStream", &json!({"acts": acts})).contains("refusal"));
    let tail = direct.tail(&case).await;
    reader.client(&vendor).reaches(&case, tail).await;

    let shown =
        ["Ledger/GetCase", "Ledger/Replay"].map(|call| grpcurl(&reader, &vendor, call, &json!({"case_id": case})));
    let file = cluster.root.path().join("shown.json");
    fs::write(&file, shown.concat()).unwrap();
    let verdict = succeed(
        command("python3").arg(std::env::var("CASELEDGER_TEST_CHECKER").unwrap()).stdin(fs::File::open(file).unwrap()),
    );
    assert_eq!(verdict.trim(), format!("{} entries verify; the tail is {}", documents.len() + 1, tail.hash));

    let pages = serde_json::Deserializer::from_str(&shown[1]).into_iter::<Value>().map(Result::unwrap);
    let entries: Vec<_> = pages.flat_map(|page| page["entries"].as_array().unwrap().clone()).collect();
    for (entry, sent) in entries[1..].iter().zip(&documents) {
        assert_eq!(
            serde_json_canonicalizer::to_string(&entry["payloadSnapshot"]["object"]["content"]).unwrap(),
            serde_json_canonicalizer::to_string(sent).unwrap()
        );
    }
}

#[tokio::test]
#[ignore = "needs CASELEDGER_TEST_DATA"]
async fn vultrons_examples_are_admitted_once_they_point_at_a_real_case() {
    let (cluster, _, owner) = Cluster::with_vendor().await;
    let vendorco = cluster.enrol("vendorco").await;
    let (case, client) = (owner.create("examples").await, cluster.manager.client(&vendorco));
    crate::cases::join(&owner, &case, &vendorco, &client).await;
    let invite = client.invitation(caseledger_proto::InvitationKind::FullCase).await.id;
    for name in ["accept_full_case_invite", "add_note_to_case", "add_fix_readiness_to_participant"] {
        let mut example = read_json(&format!("vultron/{name}.json"));
        example["actor"] = vendorco.uri().into();
        match name {
            "accept_full_case_invite" => example["object"]["id"] = invite.clone().into(),
            "add_note_to_case" => (example["context"], example["target"]) = (case.clone().into(), case.clone().into()),
            _ => {
                (example["target"], example["object"]["context"]) = (case.clone().into(), case.clone().into());
                example["object"]["attributedTo"] = vendorco.uri().into();
            }
        }
        client.act(&case, example).await;
    }
    let chain = Chain::of(&client, &case).await;
    assert_eq!(
        chain.semantic_types()[5..],
        ["accept_invite_actor_to_full_case", "add_note_to_case", "add_participant_status_to_participant"]
    );
    let participant = client.case(&case).await.participants.remove(2);
    assert_eq!((participant.rm_state.as_str(), participant.vf_state.as_str()), ("ACCEPTED", "VF"));
}

#[test]
#[ignore = "needs CASELEDGER_TEST_DATA"]
fn the_eddsa_jcs_2022_vectors_reproduce() {
    use caseledger_shared::identity::{SecretKey, proof};
    let canonical = |name: &str| Canonical::of(&read_json(&format!("eddsa-jcs-2022/{name}.json"))).unwrap();
    let secret = bs58::decode(&read_json("eddsa-jcs-2022/keyPair.json")["privateKeyMultibase"].as_str().unwrap()[1..])
        .into_vec()
        .unwrap();
    let (key, unsigned, signed) =
        (SecretKey::from_seed(secret[2..].try_into().unwrap()), canonical("unsigned"), canonical("signedJCS"));
    assert_eq!(unsigned.as_str(), fs::read_to_string(test_data("eddsa-jcs-2022/canonDocJCS.txt")).unwrap());
    let options = canonical("proofConfigJCS");
    assert_eq!(
        proof::sign(&unsigned.json().object().unwrap(), &key, options.json().object().unwrap().get("created")),
        signed
    );
    assert_eq!(proof::verify(&signed.json().object().unwrap()).unwrap(), Some(key.public()));
}
