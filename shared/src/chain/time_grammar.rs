//! Reading a date and time with an offset.
//!
//! New input must be RFC 3339. But release 0.1 admitted much of ISO 8601, and `apply` must read those entries in the
//! same way for ever. So that wider grammar is written out here, where no upgrade of a library can change it:
//!
//! | Part | RFC 3339 | Also |
//! |---|---|---|
//! | Date | `2030-03-01` | `20300301`; a year of a sign and six digits |
//! | Between | `T`, `t` or a space | |
//! | Time | `12:00:00`, `12:00:00.5` | `12`, `12:00`, `1200`, `120000`; a comma before the fraction |
//! | Offset | `Z`, `z`, `+02:00` | A sign and any form of a time, up to 25 hours |
//! | After | | Anything in square brackets, which is ignored |
//!
//! Second 60 counts as second 59. Digits past the nanosecond count as zero.

use jiff::civil::Date;

const NANOSECONDS: i128 = 1_000_000_000;

pub(super) struct Reading {
    /// Since 1970.
    pub microseconds: i64,
    pub is_rfc3339: bool,
}

pub(super) fn read(text: &str) -> Option<Reading> {
    let mut reader = Reader { rest: text.as_bytes(), is_rfc3339: true };
    let days = reader.date()?;
    reader.take(b"Tt ")?;
    let time = reader.clock(23)?;
    reader.is_rfc3339 &= time.fields == 3;
    let offset = match reader.take(b"Zz+-")? {
        b'Z' | b'z' => 0,
        sign => {
            let offset = reader.clock(25)?;
            reader.is_rfc3339 &= offset.fields == 2 && offset.nanoseconds < 24 * 3600 * NANOSECONDS;
            if sign == b'-' { -offset.nanoseconds } else { offset.nanoseconds }
        }
    };
    if !matches!(reader.rest, [] | [b'[', .., b']']) {
        return None;
    }
    let nanoseconds = i128::from(days) * 86_400 * NANOSECONDS + time.nanoseconds - offset;
    Some(Reading {
        microseconds: (nanoseconds / 1000).try_into().ok()?,
        is_rfc3339: reader.is_rfc3339 && reader.rest.is_empty(),
    })
}

/// A time of day, or an offset without its sign.
struct Clock {
    nanoseconds: i128,
    /// How many of the hour, the minute and the second it states.
    fields: usize,
}

struct Reader<'a> {
    rest: &'a [u8],
    /// So far.
    is_rfc3339: bool,
}

impl Reader<'_> {
    /// The next byte, if it is one of these.
    fn take(&mut self, any_of: &[u8]) -> Option<u8> {
        let next = self.rest.first().copied().filter(|next| any_of.contains(next))?;
        self.rest = &self.rest[1..];
        Some(next)
    }

    fn number(&mut self, digits: usize) -> Option<i32> {
        let (number, rest) =
            self.rest.split_at_checked(digits).filter(|(number, _)| number.iter().all(u8::is_ascii_digit))?;
        self.rest = rest;
        Some(number.iter().fold(0, |value, digit| 10 * value + i32::from(digit - b'0')))
    }

    /// Returns the days since 1970.
    fn date(&mut self) -> Option<i64> {
        let sign = self.take(b"+-");
        let year = if sign.is_some() { self.number(6)? } else { self.number(4)? };
        let year = if sign == Some(b'-') { -year } else { year };
        let has_dashes = self.take(b"-").is_some();
        let month = self.number(2)?;
        if has_dashes {
            self.take(b"-")?;
        }
        let date = Date::new(year.try_into().ok()?, month as i8, self.number(2)? as i8).ok()?;
        self.is_rfc3339 &= sign.is_none() && has_dashes;
        Some(date.duration_since(Date::constant(1970, 1, 1)).as_hours() / 24)
    }

    fn clock(&mut self, hour_max: i32) -> Option<Clock> {
        let mut values = [self.number(2).filter(|hour| *hour <= hour_max)?, 0, 0];
        let (has_colons, mut fields) = (self.rest.starts_with(b":"), 1);
        while fields < 3 {
            let is_next =
                if has_colons { self.take(b":").is_some() } else { self.rest.first().is_some_and(u8::is_ascii_digit) };
            if !is_next {
                break;
            }
            values[fields] = self.number(2)?;
            fields += 1;
        }
        let [hour, minute, second] = values;
        let fraction = if fields == 3 { self.fraction()? } else { 0 };
        self.is_rfc3339 &= has_colons;
        let seconds = i128::from(3600 * hour + 60 * minute + second.min(59));
        (minute < 60 && second <= 60).then_some(Clock { nanoseconds: seconds * NANOSECONDS + fraction, fields })
    }

    /// In nanoseconds; zero if there is none.
    fn fraction(&mut self) -> Option<i128> {
        let Some(mark) = self.take(b".,") else { return Some(0) };
        self.is_rfc3339 &= mark == b'.';
        let digits = self.rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let kept = digits.min(9);
        let value = self.number(kept).filter(|_| kept > 0)?;
        self.rest = &self.rest[digits - kept..];
        Some(i128::from(value) * 10_i128.pow(9 - kept as u32))
    }
}
