use caseledger_client::{Client, Config, Event, Target};
use caseledger_proto as pb;
use serde_json::json;

/// Usage: `notes IDENTITY URL...`. It creates a case, writes three notes at once, and reads the case back.
#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let identity = arguments.next().unwrap_or_default().into();
    let client = Client::connect(Config { identity, servers: arguments.collect(), ..Config::default() }).await?;

    let request = pb::CreateCaseRequest { name: "Overflow in libexample".into(), ..Default::default() };
    let case = Target::of(&client.create_case(request).await?)?;
    let note = async |text| {
        let activity = json!({"type": "Add", "object": {"type": "Note", "content": text}});
        client.submit(&case, &activity.to_string()).await
    };
    tokio::try_join!(note("Reproduced on 2.4."), note("2.3 is not affected."), note("A fix is in review."))?;

    let mut replay = client.replay(&case.id, None, false);
    while let Some(event) = replay.next().await? {
        match event {
            Event::Entries(entries) => {
                entries.iter().for_each(|entry| println!("{} {}", entry.index, entry.semantic_type))
            }
            Event::Interrupted(why) => eprintln!("trying again: {}", why.message()),
        }
    }
    Ok(())
}
