//! Slots in a [`MemoryStore`]. Nothing here expires, since no holder can vanish without the store.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tower_request_key::Key;

use super::acquire::Answer;
use super::permit::{Release, Slot};
use crate::{Cause, MemoryStore};

/// The slots that all the instances of one bulkhead hold.
pub(crate) type SharedCounts = Arc<Mutex<Counts>>;

/// Slots in use by key. A key with none has no entry.
#[derive(Default)]
pub(crate) struct Counts(HashMap<Key, usize>);

impl Counts {
    fn of(&self, key: &Key) -> usize {
        self.0.get(key).copied().unwrap_or(0)
    }

    fn add(&mut self, key: &Key) {
        *self.0.entry(key.clone()).or_default() += 1;
    }

    fn remove(&mut self, key: &Key) {
        match self.0.get_mut(key) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.0.remove(key)),
        }
    }
}

pub(super) struct MemorySlots {
    store: MemoryStore,
    fleet: SharedCounts,
    /// Always locked before `fleet`.
    own: Mutex<Counts>,
}

impl MemorySlots {
    pub(super) fn new(store: MemoryStore, name: &str) -> Arc<Self> {
        Arc::new(Self { fleet: store.slots(name), own: Mutex::default(), store })
    }

    pub(super) fn ask(self: &Arc<Self>, key: &Key, limit: usize) -> Answer {
        if !self.store.is_available() && self.own.lock().of(key) < limit {
            return Answer::Failed(Cause::Unavailable);
        }
        self.take_if(key, |_, fleet| fleet < limit).map_or(Answer::Full, Answer::Granted)
    }

    /// Takes a slot whatever the others hold, if this instance has fewer than `ceiling`.
    pub(super) fn take_unasked(self: &Arc<Self>, key: &Key, ceiling: usize) -> Option<Slot> {
        self.take_if(key, |own, _| own < ceiling)
    }

    pub(super) fn keys(&self) -> usize {
        self.own.lock().0.len()
    }

    fn take_if(self: &Arc<Self>, key: &Key, fits: impl Fn(usize, usize) -> bool) -> Option<Slot> {
        let (mut own, mut fleet) = (self.own.lock(), self.fleet.lock());
        fits(own.of(key), fleet.of(key)).then(|| {
            own.add(key);
            fleet.add(key);
            Slot::new(self.clone(), key)
        })
    }
}

impl Release for MemorySlots {
    fn release(self: Arc<Self>, key: &Key) {
        let (mut own, mut fleet) = (self.own.lock(), self.fleet.lock());
        own.remove(key);
        fleet.remove(key);
    }
}
