//! Whether an actor's acts need proofs, and whether it validates, are two settings.

use caseledger_tests::*;

use crate::cases::{invite, participant};

#[tokio::test]
async fn a_new_identity_needs_proofs_and_holds_no_quorum_up_until_a_rotation_says_so() {
    let (cluster, vendor, owner) = Cluster::with_vendor().await;
    let (_replica, guest) = (cluster.replica(&vendor).await, cluster.enrol_with("guest", &[]).await);
    let case = owner.create("policy").await;
    let run = |words: &[&str]| succeed(&mut guest.cli(&cluster.manager, words));
    let unsigned = async || cluster.manager.client(&guest).try_act(&case, note("unsigned")).await;
    let rotate = |flag| {
        guest.run(&["rotate", flag]);
        run(&["identity", "publish", &guest.manifest_path()]);
    };
    owner.act(&case, invite(&guest)).await;
    run(&["invitation", "accept"]);
    assert!(unsigned().await.unwrap_err().message().contains("need a proof"));
    run(&["note", &case, "signed"]);
    owner.validated(&case, owner.tail(&case).await).await;

    rotate("--allow-unsigned");
    unsigned().await.unwrap();
    rotate("--validator");
    unsigned().await.unwrap();
    let waits = async || run(&["case", "show", &case]).contains("waits for https://guest.example\n");
    eventually("only the guest is awaited", waits).await;

    rotate("--require-proofs");
    rotate("--no-validator");
    let seat = participant(&owner, &case, &guest).await;
    assert!(seat.needs_proofs && !seat.validates && unsigned().await.is_err(), "{seat:?}");
    run(&["note", &case, "signed again"]);
    owner.validated(&case, owner.tail(&case).await).await;
    assert!(!run(&["case", "show", &case]).contains("waits for"));
}
