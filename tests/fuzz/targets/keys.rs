//! Every key prints as short inert text, which parses back to the same key.

#![no_main]

use tower_request_key::Key;

libfuzzer_sys::fuzz_target!(|text: &str| {
    check(&Key::new(text));
    match text.parse::<Key>() {
        Ok(key) => {
            check(&key);
            check(&key.and(&Key::new(text)));
        }
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    }
});

fn check(key: &Key) {
    let printed = key.to_string();
    assert_eq!(printed.as_bytes(), key.as_bytes());
    assert!(printed.len() <= 63, "{key}");
    assert!(printed.chars().all(|c| c.is_ascii_alphanumeric() || "-._@/%:,".contains(c)), "{key}");
    assert_eq!(printed.parse().as_ref(), Ok(key));
}
