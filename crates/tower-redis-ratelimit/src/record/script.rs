//! Puts the Lua files together, one script an algorithm.

use std::sync::LazyLock;

use crate::Algorithm;
use crate::store::redis::call::Script;

/// Lua makes every function anew on every run. So the general code is wrapped in `load_general`,
/// which runs only when the shortcut for the commonest call does not apply.
macro_rules! script {
    ($($algorithm:literal),*; $shortcut:literal) => {
        LazyLock::new(|| {
            Script::new(concat!(
                include_str!("lua/prelude.lua"),
                include_str!($shortcut),
                "local function load_general()\n",
                include_str!("lua/section.lua"),
                include_str!("lua/counter.lua"),
                $(include_str!($algorithm),)*
                include_str!("lua/record.lua"),
                include_str!("lua/repair.lua"),
                include_str!("lua/apply.lua"),
                "return run\nend\n",
                include_str!("lua/main.lua"),
            ))
        })
    };
}

static SLIDING_WINDOW: LazyLock<Script> =
    script!("lua/slices.lua", "lua/sliding_window.lua"; "lua/shortcut/sliding_window.lua");
static SLIDING_LOG: LazyLock<Script> = script!("lua/sliding_log.lua"; "lua/shortcut/none.lua");
static TOKEN_BUCKET: LazyLock<Script> =
    script!("lua/slices.lua", "lua/token_bucket.lua"; "lua/shortcut/none.lua");
static FIXED_WINDOW: LazyLock<Script> = script!("lua/fixed_window.lua"; "lua/shortcut/none.lua");

pub(crate) fn of(algorithm: Algorithm) -> &'static Script {
    match algorithm {
        Algorithm::SlidingWindow => &SLIDING_WINDOW,
        Algorithm::SlidingLog => &SLIDING_LOG,
        Algorithm::TokenBucket => &TOKEN_BUCKET,
        Algorithm::FixedWindow => &FIXED_WINDOW,
    }
}
