//! Puts the Lua files together, one script an algorithm.

use std::sync::LazyLock;

use crate::Algorithm;
use crate::store::redis::call::Script;

macro_rules! lua {
    ($($file:literal),*) => { concat!($(include_str!(concat!("lua/", $file, ".lua"))),*) };
}

static SLIDING_WINDOW: LazyLock<Script> = LazyLock::new(|| {
    assemble(Some(lua!("shortcut/sliding_window")), lua!("slices", "sliding_window"))
});
static SLIDING_LOG: LazyLock<Script> = LazyLock::new(|| assemble(None, lua!("sliding_log")));
static TOKEN_BUCKET: LazyLock<Script> =
    LazyLock::new(|| assemble(Some(lua!("shortcut/token_bucket")), lua!("slices", "token_bucket")));
static FIXED_WINDOW: LazyLock<Script> =
    LazyLock::new(|| assemble(Some(lua!("shortcut/fixed_window")), lua!("fixed_window")));

/// Fills in `main.lua` with an algorithm, and with its step in the shortcut if it has one.
fn assemble(step: Option<&str>, algorithm: &str) -> Script {
    let shortcut = step.map(|step| lua!("shortcut/take").replace("-- {step}", step));
    let general = [lua!("section", "counter"), algorithm, lua!("record", "repair", "apply")];
    Script::new(
        lua!("main")
            .replace("-- {shortcut}", &shortcut.unwrap_or_default())
            .replace("-- {general}", &general.concat()),
    )
}

pub(crate) fn of(algorithm: Algorithm) -> &'static Script {
    match algorithm {
        Algorithm::SlidingWindow => &SLIDING_WINDOW,
        Algorithm::SlidingLog => &SLIDING_LOG,
        Algorithm::TokenBucket => &TOKEN_BUCKET,
        Algorithm::FixedWindow => &FIXED_WINDOW,
    }
}
