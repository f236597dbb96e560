//! Lengths of time, as flags take them.

use std::time::Duration;

use crate::refusal::Result;

const LENGTH_MAX: Duration = Duration::from_secs(365_250 * 86_400);

/// Reads a length of time: a whole number from 1, and a unit.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|next: char| !next.is_ascii_digit()).unwrap_or(text.len()));
    let seconds = match unit.trim_start() {
        _ if number.trim_start_matches('0').is_empty() => 0,
        "s" | "second" | "seconds" => 1,
        "min" | "minute" | "minutes" => 60,
        "h" | "hour" | "hours" => 3600,
        "d" | "day" | "days" => 86_400,
        "w" | "week" | "weeks" => 7 * 86_400,
        "m" => return Err("this is ambiguous: it could be minutes or months; write 90d, or 30min".into()),
        _ => 0,
    };
    if seconds == 0 {
        return Err("give a whole number from 1 and a unit, such as 90s, 30min, 12h, 90d or 2w".into());
    }
    let length = number.parse::<u64>().ok().and_then(|number| number.checked_mul(seconds)).map(Duration::from_secs);
    length.filter(|length| *length <= LENGTH_MAX).ok_or_else(|| "this is past the limit of 1,000 years".into())
}
