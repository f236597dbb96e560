//! New input is exactly RFC 3339. A recorded time may be in any form that release 0.1 admitted.

use caseledger_shared::chain::Time;

/// 2030-03-01T12:00:00Z.
const NOON: Time = Time(1_898_596_800_000_000);

#[test]
fn rfc_3339_is_read_in_new_and_in_recorded_acts() {
    for text in
        ["2030-03-01T12:00:00Z", "2030-03-01t12:00:00.000z", "2030-03-01 14:30:00+02:30", "2030-02-28T23:00:00-13:00"]
    {
        assert_eq!((Time::from_rfc3339(text).ok(), Time::from_recorded(text).ok()), (Some(NOON), Some(NOON)), "{text}");
    }
}

#[test]
fn the_wider_forms_are_read_only_in_recorded_acts() {
    let forms = [
        "2030-03-01T12Z",
        "2030-03-01T12:00Z",
        "20300301T120000Z",
        "+002030-03-01T12:00:00Z",
        "2030-03-01T12:00:00,0Z",
        "2030-03-01T14:00:00+02",
        "2030-03-01T14:00:00+0200",
        "2030-03-01T14:00:01+02:00:01",
        "2030-03-02T13:00:00+25:00",
        "2030-03-01T13:00:00+01:00[Europe/Paris]",
    ];
    for text in forms {
        assert_eq!((Time::from_rfc3339(text).ok(), Time::from_recorded(text).ok()), (None, Some(NOON)), "{text}");
    }
}

#[test]
fn what_is_no_time_or_past_a_limit_is_refused_as_such() {
    let refused = [
        ("2030-03-01", "not an RFC 3339 time"),
        ("2030-03-01T12:00:00", "not an RFC 3339 time"),
        ("2030-02-30T12:00:00Z", "not an RFC 3339 time"),
        ("2030-03-01T24:00:00Z", "not an RFC 3339 time"),
        ("1969-12-31T23:59:59Z", "past the limit"),
        ("9999-12-31T00:00:00Z", "past the limit"),
    ];
    for (text, says) in refused {
        for read in [Time::from_rfc3339, Time::from_recorded] {
            assert!(read(text).unwrap_err().message.contains(says), "{text}");
        }
    }
}
