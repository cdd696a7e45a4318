//! What the connections carry: one script run on one record.

use std::sync::Arc;

use crate::store::StoreError;

/// A Lua script. It reads `KEYS[i]` with `ARGV[i]`, and returns one string for one key or an array
/// of strings for several.
#[derive(Debug)]
pub(crate) struct Script {
    pub(crate) source: String,
    pub(crate) sha: String,
}

impl Script {
    pub(crate) fn new(source: impl Into<String>) -> Self {
        let source = source.into();
        Self { sha: redis::Script::new(&source).get_hash().to_owned(), source }
    }
}

/// Work for one record. Each accepted submission ends in exactly one of two ways: `depart` returns
/// `false`, or `arrive` is called (without `depart`, if the call could not be sent). Neither is
/// called with a lock held or from inside `submit`, and both may submit again.
pub(crate) trait Call: Send + Sync + 'static {
    fn script(&self) -> &'static Script;

    /// The record's name in Redis.
    fn record(&self) -> &[u8];

    /// The record's Cluster slot.
    fn slot(&self) -> u16;

    /// Appends the script's argument, as late as possible, so that the call takes along everything
    /// that has gathered since it was submitted. `false` means that nothing is left to send.
    fn depart(&self, argument: &mut Vec<u8>) -> bool;

    /// Takes the script's reply for this record, however late it is.
    fn arrive(self: Arc<Self>, reply: Result<&[u8], StoreError>);
}
