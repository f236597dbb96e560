//! The messages of a replica's link, to and from protobuf. Parsing, hashes and proofs are dealt with here, before any
//! lock is taken.

use crate::{manager_message::Kind as Down, replica_message::Kind as Up};

use caseledger_shared::{
    case::Received,
    chain::{ActorId, Entry, Time},
    messages::{
        Announced, BATCH_ACTS_MAX, Fetch, HeadToken, Hello, LinkProgress, Reseed, Statement, Submission, ToManager,
        ToReplica,
    },
    refusal,
    refusal::{Refusal, Result},
    require,
    summary::{Differences, Summary},
};
use uuid::Uuid;

use super::chain::{
    entry_to_wire, optional_position, required, result_from_wire, results_to_wire, standing_from_wire,
    standing_to_wire, take_payload, verify_entry,
};
use crate as pb;

impl From<Hello> for pb::Hello {
    fn from(hello: Hello) -> Self {
        Self {
            node_id: hello.node.to_string(),
            cases_held: hello.cases_held,
            head_tokens: hello.head_tokens.into_iter().map(|token| token.0).collect(),
            clock: hello.clock.map(|clock| clock.to_string()).unwrap_or_default(),
            summary: hello.summary.as_ref().map(Summary::to_bytes).unwrap_or_default(),
        }
    }
}

impl TryFrom<pb::Hello> for Hello {
    type Error = Refusal;

    fn try_from(hello: pb::Hello) -> Result<Self> {
        let node = hello.node_id.parse().map_err(|_| refusal!(BadRequest, "`node_id` must be a UUID"))?;
        require!(
            hello.head_tokens.len() <= Self::HEAD_TOKENS_MAX,
            TooLarge,
            "a `hello` has at most {} head tokens",
            Self::HEAD_TOKENS_MAX
        );
        let clock = if hello.clock.is_empty() { None } else { Some(Time::from_rfc3339(&hello.clock)?) };
        let head_tokens = hello.head_tokens.into_iter().map(HeadToken).collect();
        let summary = if hello.summary.is_empty() { None } else { Some(Summary::from_bytes(&hello.summary)?) };
        Ok(Self { node, cases_held: hello.cases_held, head_tokens, clock, summary })
    }
}

impl From<Differences> for pb::Differences {
    fn from(Differences { buckets, differing }: Differences) -> Self {
        Self { buckets, differing: differing.into_iter().collect() }
    }
}

impl From<pb::Differences> for Differences {
    fn from(pb::Differences { buckets, differing }: pb::Differences) -> Self {
        Self { buckets, differing: differing.into_iter().collect() }
    }
}

impl From<Statement> for pb::Statement {
    fn from(statement: Statement) -> Self {
        Self { case_id: statement.case.to_string(), ledger_position: statement.position.map(Into::into) }
    }
}

impl TryFrom<pb::Statement> for Statement {
    type Error = Refusal;

    fn try_from(statement: pb::Statement) -> Result<Self> {
        Ok(Self { case: statement.case_id.parse()?, position: optional_position(statement.ledger_position)? })
    }
}

impl From<Fetch> for pb::Fetch {
    fn from(Fetch { case, highest, count }: Fetch) -> Self {
        Self { case_id: case.to_string(), highest_index: Some(highest), count }
    }
}

impl TryFrom<pb::Fetch> for Fetch {
    type Error = Refusal;

    fn try_from(fetch: pb::Fetch) -> Result<Self> {
        let highest = required(fetch.highest_index.filter(|index| *index >= 0), "highest_index")?;
        Ok(Self { case: fetch.case_id.parse()?, highest, count: fetch.count })
    }
}

/// A replica forwards only the acts that it could parse.
pub fn up_to_wire(message: ToManager) -> pb::ReplicaMessage {
    let forwarded = |Submission { draft, stamped_by_node, .. }| {
        draft.map_or(pb::ForwardedAct::default(), |draft| pb::ForwardedAct {
            case_id: draft.case.to_string(),
            activity_json: draft.activity.into_string(),
            stamped_by_node,
        })
    };
    let kind = match message {
        ToManager::Read(statement) => Up::Read(statement.into()),
        ToManager::Reject(statement) => Up::Reject(statement.into()),
        ToManager::Fault { case, detail } => Up::Fault(pb::Fault { case_id: case.to_string(), detail }),
        ToManager::Fetch(fetch) => Up::Fetch(fetch.into()),
        ToManager::Offer(entry) => Up::Offer(entry_to_wire(*entry, true)),
        ToManager::Summary(summary) => Up::Summary(summary.to_bytes()),
        ToManager::OpeningReads(count) => Up::OpeningReads(count),
        ToManager::Clock(clock) => Up::Clock(clock.to_string()),
        ToManager::Acts { number, acts } => {
            Up::Acts(pb::ForwardedActs { number, acts: acts.into_iter().map(forwarded).collect() })
        }
    };
    pb::ReplicaMessage { kind: Some(kind) }
}

/// `new_id` names an act that has no id of its own.
pub fn up_from_wire(
    message: pb::ReplicaMessage,
    sender: &ActorId,
    now: Time,
    new_id: fn() -> Uuid,
) -> Result<ToManager> {
    Ok(match required(message.kind, "kind")? {
        Up::Read(statement) => ToManager::Read(statement.try_into()?),
        Up::Reject(statement) => ToManager::Reject(statement.try_into()?),
        Up::Fault(fault) => ToManager::Fault { case: fault.case_id.parse()?, detail: fault.detail },
        Up::Fetch(fetch) => ToManager::Fetch(fetch.try_into()?),
        Up::Offer(entry) => ToManager::Offer(Box::new(entry.try_into()?)),
        Up::Summary(bytes) => ToManager::Summary(Summary::from_bytes(&bytes)?),
        Up::OpeningReads(count) => ToManager::OpeningReads(count),
        Up::Clock(clock) => ToManager::Clock(Time::from_rfc3339(&clock)?),
        Up::Acts(pb::ForwardedActs { number, acts }) => {
            require!(acts.len() <= BATCH_ACTS_MAX, TooLarge, "one message forwards at most {BATCH_ACTS_MAX} acts");
            let parse = |act: pb::ForwardedAct| Submission {
                stamped_by_node: act.stamped_by_node,
                ..Submission::parse(&act.case_id, Ok(act.activity_json), sender, now, new_id)
            };
            ToManager::Acts { number, acts: acts.into_iter().map(parse).collect() }
        }
    })
}

/// `read` gives the entries that the message names.
pub fn down_to_wire<Entries, I: Iterator<Item = Entry>>(
    message: ToReplica<Entries>,
    read: impl FnOnce(Entries) -> I,
    mut send: impl FnMut(pb::ManagerMessage),
) {
    let mut push = |kind| send(pb::ManagerMessage { kind: Some(kind) });
    match message {
        ToReplica::Seed(seed) => push(Down::Seed((&seed).into())),
        ToReplica::Announce(entries) => {
            read(entries).for_each(|entry| push(Down::Announce(entry_to_wire(entry, true))))
        }
        ToReplica::ReadAnswer { case, verdict } => push(Down::ReadAnswer(pb::ReadAnswer {
            case_id: case.to_string(),
            standing: standing_to_wire(verdict.map(|(standing, _)| standing)),
            ledger_position: verdict.map(|(_, position)| position.into()),
            paused: false,
        })),
        ToReplica::Paused(case) => {
            push(Down::ReadAnswer(pb::ReadAnswer { case_id: case.to_string(), paused: true, ..Default::default() }))
        }
        ToReplica::Fetch(fetch) => push(Down::Fetch(fetch.into())),
        ToReplica::HeadToken(token) => push(Down::HeadToken(token.0)),
        ToReplica::Differences(differences) => push(Down::Differences(differences.into())),
        ToReplica::Progress(LinkProgress { lag, is_caught_up, is_paused }) => {
            push(Down::Progress(pb::LinkProgress { lag, caught_up: is_caught_up, paused: is_paused }))
        }
        ToReplica::Clock(clock) => push(Down::Clock(clock.to_string())),
        ToReplica::Reseed(Reseed { seed, position, provoked_by }) => push(Down::Reseed(pb::Reseed {
            seed: Some((&seed).into()),
            ledger_position: Some(position.into()),
            provoked_by: Some(provoked_by.into()),
        })),
        ToReplica::Results { number, results } => {
            push(Down::Results(pb::ForwardedResults { number, results: results_to_wire(results) }));
        }
    }
}

pub fn down_from_wire(message: pb::ManagerMessage) -> Result<ToReplica> {
    Ok(match required(message.kind, "kind")? {
        Down::Seed(seed) => ToReplica::Seed(seed.try_into()?),
        Down::Announce(entry) => ToReplica::Announce(announced(entry)?),
        Down::Fetch(fetch) => ToReplica::Fetch(fetch.try_into()?),
        Down::HeadToken(token) => {
            require!(
                token.len() <= HeadToken::BYTES_MAX,
                TooLarge,
                "a head token is at most {} bytes",
                HeadToken::BYTES_MAX
            );
            ToReplica::HeadToken(HeadToken(token))
        }
        Down::Differences(differences) => ToReplica::Differences(differences.into()),
        Down::Progress(pb::LinkProgress { lag, caught_up, paused }) => {
            ToReplica::Progress(LinkProgress { lag, is_caught_up: caught_up, is_paused: paused })
        }
        Down::Clock(clock) => ToReplica::Clock(Time::from_rfc3339(&clock)?),
        Down::ReadAnswer(answer) if answer.paused => ToReplica::Paused(answer.case_id.parse()?),
        Down::ReadAnswer(answer) => ToReplica::ReadAnswer {
            case: answer.case_id.parse()?,
            verdict: standing_from_wire(answer.standing()).zip(optional_position(answer.ledger_position)?),
        },
        Down::Reseed(reseed) => ToReplica::Reseed(Reseed {
            seed: required(reseed.seed, "seed")?.try_into()?,
            position: required(reseed.ledger_position, "ledger_position")?.try_into()?,
            provoked_by: required(reseed.provoked_by, "provoked_by")?.try_into()?,
        }),
        Down::Results(pb::ForwardedResults { number, results }) => {
            ToReplica::Results { number, results: results.into_iter().map(result_from_wire).collect() }
        }
    })
}

/// Fails only if the entry does not even name a case.
pub fn announced(mut entry: pb::CaseLedgerEntry) -> Result<Announced> {
    let case = entry.case_id.parse()?;
    let received = take_payload(&mut entry)
        .and_then(|text| Received::parse(case, text, |payload| verify_entry(case, entry, payload)));
    Ok(received.map(Box::new).map_err(|fault| (case, fault)))
}
