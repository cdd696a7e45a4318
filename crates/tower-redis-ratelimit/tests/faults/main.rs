//! The promises, kept by several instances while real servers fail.
//!
//! Run with `--nocapture` to see the measured waits, recovery times and memory.

mod cluster;
mod corrections;
mod errors;
mod flood;
mod lost_writes;
mod policies;
mod random;
mod slow;
mod support;
