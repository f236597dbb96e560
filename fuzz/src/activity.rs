//! Each line is an activity, applied to a real case in each participant's name. A refusal must change nothing.

#![no_main]

use std::sync::LazyLock;

use caseledger_shared::{
    case::{Act, CaseState, Context, Draft},
    chain::{Entry, EntryFields},
    refusal::Result,
    verify::Line,
};
use caseledger_views::timeline::Summary;

static CASE: LazyLock<(CaseState, Entry)> = LazyLock::new(|| {
    let mut lines = include_str!("export.jsonl").lines().map(|line| Line::parse(line).unwrap());
    let Some(Line::Seed(seed)) = lines.next() else { unreachable!() };
    let (mut state, mut last) = (CaseState::new(seed), None);
    while let Some(Line::Entry(entry)) = lines.next() {
        state.apply(&Act::of_entry(&entry).unwrap(), Context { entry: &entry, stamp_is_held: true }).unwrap();
        last = Some(entry);
    }
    (state, last.unwrap())
});

fn admit(state: &mut CaseState, last: &Entry, seat: usize, text: &str) -> Result<Entry> {
    let new_id = || format!("{:032x}", last.index).parse().unwrap();
    let mut draft = Draft::parse(last.case, text, &state.participants[seat].actor, last.received_at, new_id)?;
    if draft.takes_stamp() {
        draft.stamp(last.position())?;
    }
    let fields = EntryFields {
        case: last.case,
        index: last.index + 1,
        object_id: draft.act.id.clone(),
        semantic_type: state.classify(&draft.act)?.to_string(),
        received_at: last.received_at,
        previous: last.position().hash,
        payload: draft.activity,
    };
    let (entry, before) = (fields.seal(), state.clone());
    Summary::of(&entry, &Default::default());
    // What the manager admits, a replica reads the same way.
    let applied = state.apply(&Act::of_entry(&entry).unwrap(), Context { entry: &entry, stamp_is_held: true });
    assert!(applied.is_ok() || *state == before);
    applied.map(|_| entry)
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (mut state, mut last) = CASE.clone();
    for (line, seat) in text.lines().flat_map(|line| (0..3).rev().map(move |seat| (line, seat))) {
        last = admit(&mut state, &last, seat, line).unwrap_or(last);
    }
});
