//! A log holds its metadata under these names, so they can never change.

use caseledger_ledger::schema::{Key, Kind};
use caseledger_shared::{
    chain::{CaseId, Hex},
    identity::PublicKey,
};
use caseledger_store::LogOffset;
use uuid::Uuid;

#[test]
fn the_names_are_those_of_the_log_format() {
    let case = CaseId(Uuid::from_u128(1));
    let actor = &"https://a.example".parse().unwrap();
    let master = PublicKey(Hex([0xab; 32]));
    let node = Uuid::from_u128(2);
    let names = [
        (Key::Owner, "owner".into()),
        (Key::Home, "home".into()),
        (Key::Damage(LogOffset(255)), "damage/00000000000000ff".into()),
        (Key::Manifest(master, 17), format!("manifest/{master}/00000011")),
        (Key::Listed(master), format!("listed/{master}")),
        (Key::Validation(case, master), format!("vote/{case}/{master}")),
        (Key::Validated(case), format!("validated/{case}")),
        (Key::Abandoned(case), format!("abandoned/{case}")),
        (Key::Fork(case), format!("fork/{case}")),
        (Key::Evidence(case, 1, 2), format!("evidence/{case}/0000000100000002")),
        (Key::Actor(actor), "actor/https://a.example".into()),
        (Key::Peer(case, actor, None), format!("peer/{case}/https://a.example ")),
        (Key::Peer(case, actor, Some(node)), format!("peer/{case}/https://a.example {node}")),
        (Key::Node(actor, node), format!("node/https://a.example {node}")),
        (Key::Unrecorded(actor), "unrecorded/https://a.example".into()),
        (Key::Recovery, "recovery".into()),
        (Key::CatchingUp, "catching-up".into()),
        (Key::Released, "released".into()),
        (Key::Resuming, "resuming".into()),
        (Key::Reported(actor, node), format!("reported/https://a.example {node}")),
        (Key::Claim(case, actor, node), format!("claim/{case}/https://a.example {node}")),
    ];
    for (key, name) in names {
        assert_eq!(key.to_string(), name);
        assert_eq!(Kind::of(&name).map(|(kind, _)| kind), Some(Kind::from(key)));
    }
}
