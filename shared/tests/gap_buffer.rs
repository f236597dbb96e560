//! The gap buffer's bounds.

use std::time::Duration;

use caseledger_shared::{
    chain::{BufferLimits, Buffered, CaseId, Entry, EntryFields, GapBuffer, Hex, Time},
    json::Canonical,
};

struct Item(Entry);

impl Buffered for Item {
    fn entry(&self) -> &Entry {
        &self.0
    }
}

fn case(number: u8) -> CaseId {
    format!("urn:uuid:00000000-0000-0000-0000-0000000000{number:02}").parse().unwrap()
}

fn item(number: u8, index: i32, bytes: usize) -> Item {
    let (object_id, semantic_type, payload) =
        (String::new(), String::new(), Canonical::of(&"x".repeat(bytes)).unwrap());
    Item(
        EntryFields {
            case: case(number),
            index,
            object_id,
            semantic_type,
            received_at: Time(0),
            previous: Hex([0; 32]),
            payload,
        }
        .seal(),
    )
}

fn insert(buffer: &mut GapBuffer<Item>, item: Item, tail: Option<i32>) -> Vec<(CaseId, i32)> {
    buffer.insert(item, tail, Duration::ZERO).iter().map(|dropped| (dropped.0.case, dropped.0.index)).collect()
}

#[test]
fn a_full_case_drops_the_entry_farthest_ahead() {
    let mut buffer = GapBuffer::new(BufferLimits::default());
    (10..10 + 4096).for_each(|index| assert_eq!(insert(&mut buffer, item(1, index, 0), Some(0)), []));
    assert_eq!(insert(&mut buffer, item(1, 5, 0), Some(0)), [(case(1), 4105)]);
    assert_eq!(insert(&mut buffer, item(1, 9000, 0), Some(0)), [(case(1), 9000)]);
    (2..7).for_each(|index| assert_eq!(insert(&mut buffer, item(2, index + 1, 3 << 20), Some(0)), []));
    assert_eq!(insert(&mut buffer, item(2, 2, 3 << 20), Some(0)), [(case(2), 7)]);
}

#[test]
fn a_full_buffer_drops_from_unseeded_cases_first() {
    let mut buffer = GapBuffer::new(BufferLimits { total_bytes: 350_000, ..BufferLimits::default() });
    for (number, index, tail) in [(1, 1005, Some(1000)), (2, 50, Some(0)), (3, 0, None)] {
        assert_eq!(insert(&mut buffer, item(number, index, 100_000), tail), []);
    }
    assert_eq!(insert(&mut buffer, item(1, 1002, 100_000), Some(1000)), [(case(3), 0)]);
    assert_eq!(insert(&mut buffer, item(1, 1003, 100_000), Some(1000)), [(case(2), 50)]);
}

#[test]
fn what_ten_minutes_have_not_used_is_dropped() {
    let mut buffer = GapBuffer::new(BufferLimits::default());
    insert(&mut buffer, item(1, 5, 0), None);
    buffer.expire(case(1), Duration::from_secs(599));
    assert_eq!(buffer.count(case(1)), 1);
    buffer.expire(case(1), Duration::from_secs(600));
    assert_eq!((buffer.count(case(1)), buffer.bytes()), (0, 0));
}
