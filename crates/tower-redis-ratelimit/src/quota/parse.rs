//! Quotas as people type them.

use std::str::FromStr;
use std::time::Duration;

use super::Quota;
use crate::ConfigError;

const MAX_TEXT: usize = 100;
const FORMS: &str = "write a limit and a window, as in `10/s`, `100/min`, `1000/h` or `17/30s`";

impl FromStr for Quota {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let quota = parse(text).map_err(|advice| {
            let shown: String = text.trim().chars().take(MAX_TEXT).collect();
            ConfigError::new(format!("{shown:?} is not a quota: {advice}"))
        })?;
        quota.validate()?;
        Ok(quota)
    }
}

fn parse(text: &str) -> Result<Quota, &'static str> {
    let text = text.trim();
    if text.len() > MAX_TEXT {
        return Err(FORMS);
    }
    let (rate, burst) = split(text, "burst").map_or((text, None), |(a, b)| (a, Some(b)));
    let (limit, window) = split(rate, "/").or_else(|| split(rate, "per")).ok_or(FORMS)?;
    let quota = Quota::new(amount(limit)?, duration(window)?);
    burst.map_or(Ok(quota), |burst| Ok(quota.with_burst(amount(burst)?)))
}

/// The trimmed text on both sides of `word`, which may be in any letter case.
fn split<'a>(text: &'a str, word: &str) -> Option<(&'a str, &'a str)> {
    let at = text.to_ascii_lowercase().find(word)?;
    Some((text[..at].trim(), text[at + word.len()..].trim()))
}

fn amount(text: &str) -> Result<u64, &'static str> {
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let noun = text[number.len()..].to_ascii_lowercase();
    if !["", "r", "req", "reqs", "request", "requests", "call", "calls"].contains(&noun.as_str()) {
        return Err(FORMS);
    }
    if number.contains([',', '.']) {
        return Err(
            "a comma or a point in a limit is ambiguous; write a whole number, as in `1000/h`",
        );
    }
    number.trim().replace('_', "").parse().map_err(|_| FORMS)
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    for unit in text.split(|c: char| !c.is_alphabetic()) {
        if unit == "M" {
            return Err("`M` could be a minute or a month; write `min`, or days as in `30day`");
        }
        if unit.to_ascii_lowercase().starts_with("mo") || unit.starts_with(['y', 'Y']) {
            return Err("months and years differ in length; write days as in `1000/30day`, \
                        or use `Quota::between` for billing dates");
        }
    }
    let one = if text.starts_with(|c: char| c.is_ascii_digit()) { "" } else { "1" };
    humantime::parse_duration(&format!("{one}{}", text.to_ascii_lowercase())).map_err(|_| FORMS)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Quotas;

    #[test]
    fn reads_quotas_as_people_type_them() {
        for text in [
            "100/min",
            "100/minute",
            "100 / Min",
            "100 per minute",
            "100/1m",
            " 100 PER MINUTE ",
            "100/60s",
            "100 requests per 1 minute",
            "100r/m",
            "1_00/60 seconds",
            "100\u{a0}/\u{a0}min",
        ] {
            assert_eq!(text.parse(), Ok(Quota::per_minute(100)), "{text}");
        }
        assert_eq!("5000/day".parse(), Ok(Quota::per_day(5000)));
        assert_eq!("0/H".parse(), Ok(Quota::per_hour(0)));
        assert_eq!("1/1h30m".parse(), Ok(Quota::new(1, Duration::from_secs(5400))));
    }

    #[test]
    fn prints_what_it_reads() {
        for text in ["10/s", "17/30s", "5/250ms", "1000/30day", "10/s burst 50, 9/h", "unlimited"] {
            assert_eq!(text.parse::<Quotas>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn errors_say_what_to_write() {
        for (text, advice) in [
            ("100", "as in `10/s`"),
            ("100/", "as in `10/s`"),
            ("-1/s", "as in `10/s`"),
            ("10k/s", "as in `10/s`"),
            ("10/fortnight", "as in `10/s`"),
            ("1,000/h", "ambiguous"),
            ("1.5/s", "ambiguous"),
            ("100/1M", "a minute or a month"),
            ("100/month", "Quota::between"),
            ("100/0s", "from 1ms to 10 years"),
            ("1/9999day", "from 1ms to 10 years"),
            ("1000000000000001/s", "at most 1000000000000000"),
            ("10/s burst 0", "above zero"),
            ("10/min, 20/60s", "same window"),
            ("1/1s,1/2s,1/3s,1/4s,1/5s,1/6s,1/7s,1/8s,1/9s", "at most 8"),
            ("", "no quota"),
        ] {
            let error = text.parse::<Quotas>().unwrap_err().to_string();
            assert!(error.contains(advice), "{text}: {error}");
        }
    }
}
