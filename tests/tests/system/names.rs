//! Texts that people read as equal are equal.

use caseledger_tests::*;

#[tokio::test]
async fn a_twin_of_an_actor_is_not_enrolled_and_a_near_miss_names_its_match() {
    let (cluster, _, _) = Cluster::with_vendor().await;
    let owner = cluster.enrol("owner").await;
    cluster.manager.client(&owner).create("twins").await;
    let twins = [
        "https://Vendor.example",
        "https://vendor.example/",
        "https://vendor.example:443",
        "http://www.vendor.example",
    ];
    for (number, twin) in twins.into_iter().enumerate() {
        let folder = cluster.root.path().join(format!("twin-{number}"));
        let org = Org { master_key: folder.with_extension("key"), folder };
        org.run(&["new", "--actor", twin]);
        let (_, said) = fail(&mut cluster.operator.cli(&cluster.manager, &["actor", "add", &org.manifest_path()]));
        assert!(said.contains("reads the same as https://vendor.example,"), "{said}");
        for mut command in
            [owner.cli(&cluster.manager, &["invite", "twins", twin]), org.cli(&cluster.manager, &["case", "list"])]
        {
            let (_, said) = fail(&mut command);
            assert!(said.contains("did you mean https://vendor.example?"), "{said}");
        }
    }
}

#[tokio::test]
async fn a_name_matches_as_people_read_it_and_a_whole_id_always_wins() {
    let (cluster, vendor, client) = Cluster::with_vendor().await;
    let case = client.create("Caf\u{e9}\u{2019}s  parser \u{2013} Stra\u{df}e").await;
    let shadows = [client.create(&case).await, client.create(&case[9..]).await];
    for name in [
        "cafe\u{301}'s parser - STRASSE",
        " Caf\u{e9}'s\u{a0}parser - Stra\u{df}e\u{200b}",
        &case,
        &case[9..].to_uppercase(),
    ] {
        let shown = succeed(&mut vendor.cli(&cluster.manager, &["case", "show", name]));
        assert!(shown.contains(&case) && shadows.iter().all(|other| !shown.contains(other)), "{name}: {shown}");
    }
    client.create("Overflow in libexample").await;
    let (code, said) = fail(&mut vendor.cli(&cluster.manager, &["case", "show", "Overflow in libexmaple"]));
    assert!(code == 3 && said.contains("Overflow in libexample"), "{said}");
}
