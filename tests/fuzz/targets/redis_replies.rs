//! No reply from Redis causes a panic or an overflow. The first byte chooses the parser.

#![no_main]

use tower_redis_ratelimit::fuzzing;

/// Numbers at the edges of what a record may hold.
const EDGES: [f64; 16] = [
    1.0,
    1e3,
    1e6,
    6e7,
    1e15,
    4e15,
    1.8e15,
    1.8e15 + 6e7,
    3653.0 * 86_400e6,
    9_007_199_254_740_991.0,
    9_007_199_254_740_992.0,
    -1.8e15,
    -1.0,
    0.5,
    1e300,
    f64::NAN,
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [parser, choice, reply @ ..] = input else { return };
    match parser % 6 {
        0 => fuzzing::record_reply(reply, *choice),
        1 => fuzzing::record_reply(&doubles(reply), *choice),
        2 => fuzzing::fleet_reply(reply, usize::from(*choice)),
        3 => fuzzing::cluster_slots(reply),
        4 => fuzzing::redirect(&String::from_utf8_lossy(reply)),
        _ => fuzzing::error_reply(&String::from_utf8_lossy(reply)),
    }
});

/// One double for each byte, since random bytes seldom make a whole number, let alone a record.
fn doubles(bytes: &[u8]) -> Vec<u8> {
    let number = |&byte: &u8| match byte.checked_sub(128) {
        Some(high) => EDGES[usize::from(high) % EDGES.len()],
        None => f64::from(byte),
    };
    bytes.iter().map(number).flat_map(f64::to_le_bytes).collect()
}
