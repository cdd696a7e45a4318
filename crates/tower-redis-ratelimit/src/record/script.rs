//! Puts the Lua files together, one script an algorithm.

use std::sync::LazyLock;

use crate::Algorithm;
use crate::store::redis::call::Script;

macro_rules! lua {
    ($($file:literal),*) => { concat!($(include_str!(concat!("lua/", $file, ".lua"))),*) };
}

/// Lua makes every function anew on every run. So the general code is wrapped in `load_general`,
/// which runs only when the shortcut for the commonest call does not apply.
macro_rules! script {
    (shortcut: [$($shortcut:literal),*], general: [$($general:literal),*]) => {
        LazyLock::new(|| {
            Script::new(concat!(
                lua!("prelude", $($shortcut),*),
                "local function load_general()\n",
                lua!("section", "counter", $($general),*, "record", "repair", "apply"),
                "return run\nend\n",
                lua!("main"),
            ))
        })
    };
}

static SLIDING_WINDOW: LazyLock<Script> = script! {
    shortcut: ["shortcut/sliding_window", "shortcut/take"], general: ["slices", "sliding_window"]
};
static SLIDING_LOG: LazyLock<Script> = script! {
    shortcut: ["shortcut/none"], general: ["sliding_log"]
};
static TOKEN_BUCKET: LazyLock<Script> = script! {
    shortcut: ["shortcut/token_bucket", "shortcut/take"], general: ["slices", "token_bucket"]
};
static FIXED_WINDOW: LazyLock<Script> = script! {
    shortcut: ["shortcut/fixed_window", "shortcut/take"], general: ["fixed_window"]
};

pub(crate) fn of(algorithm: Algorithm) -> &'static Script {
    match algorithm {
        Algorithm::SlidingWindow => &SLIDING_WINDOW,
        Algorithm::SlidingLog => &SLIDING_LOG,
        Algorithm::TokenBucket => &TOKEN_BUCKET,
        Algorithm::FixedWindow => &FIXED_WINDOW,
    }
}
