//! The `grpc-timeout` header: up to eight digits, then a unit.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};

const NAME: HeaderName = HeaderName::from_static("grpc-timeout");
const MAX_DIGITS: u32 = 8;
const UNITS: [(char, Duration); 6] = [
    ('n', Duration::from_nanos(1)),
    ('u', Duration::from_micros(1)),
    ('m', Duration::from_millis(1)),
    ('S', Duration::from_secs(1)),
    ('M', Duration::from_secs(60)),
    ('H', Duration::from_secs(3600)),
];

/// A malformed value counts as none, as it does in tonic.
pub(super) fn read(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(NAME)?.to_str().ok()?;
    let (digits, unit) =
        UNITS.iter().find_map(|&(letter, unit)| Some((text.strip_suffix(letter)?, unit)))?;
    unit.checked_mul(digits.parse().ok().filter(|_| digits.len() <= MAX_DIGITS as usize)?)
}

/// Takes the time spent in the queue off the timeout, which whoever is next counts from its own start.
pub(super) fn shorten(headers: &mut HeaderMap, waited: Duration) {
    let Some(left) = read(headers).map(|timeout| timeout.saturating_sub(waited)) else { return };
    let finest = UNITS.iter().find_map(|(letter, unit)| {
        let count = left.as_nanos() / unit.as_nanos();
        (count < 10_u128.pow(MAX_DIGITS)).then(|| format!("{count}{letter}"))
    });
    if let Some(value) = finest.and_then(|text| HeaderValue::try_from(text).ok()) {
        headers.insert(NAME, value);
    }
}
