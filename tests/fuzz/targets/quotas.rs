//! Quotas that parse also print, and parse back to the same. Other text gets a one-line error.

#![no_main]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use tower_redis_ratelimit::{ConfigError, Quota, Quotas};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let all = round_trip::<Quotas>(text);
    if let Some(one) = round_trip::<Quota>(text) {
        assert_eq!(all.as_ref().map(Quotas::as_slice), Some(&[one][..]));
    }
});

fn round_trip<T: FromStr<Err = ConfigError> + Display + Debug + PartialEq>(
    text: &str,
) -> Option<T> {
    let parsed = text.parse::<T>().inspect_err(|error| {
        let message = error.to_string();
        assert!(message.len() < 2_000 && !message.contains(char::is_control), "{message:?}");
    });
    parsed.ok().inspect(|value| assert_eq!(value.to_string().parse().as_ref(), Ok(value)))
}
