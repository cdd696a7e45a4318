//! One entry for each recently seen key, in bounded memory.
//!
//! Entries leave least recently used first, but one that still matters moves to a second list
//! instead. One-off keys never reach that list, so no flood of them can push out a spent key.

use std::hash::BuildHasher;

use crossbeam_utils::CachePadded;
use foldhash::fast::RandomState;
use hashlink::LinkedHashMap;
use hashlink::linked_hash_map::RawEntryMut;
use parking_lot::Mutex;
use tower_request_key::Key;

use super::tally::Tally;

const MAX_PARTS: usize = 64;
const MIN_PART_CAPACITY: usize = 256;

pub(super) trait Value {
    /// Whether the value must outlast a flood, whatever its key's tally says.
    fn is_held(&self, now: u64) -> bool;
}

pub(super) struct Entry<V> {
    pub(super) value: V,
    pub(super) tally: Tally,
}

impl<V: Value> Entry<V> {
    pub(super) fn matters(&self, now: u64) -> bool {
        self.tally.is_spent(now) || self.value.is_held(now)
    }
}

type List<V> = LinkedHashMap<Key, Entry<V>, RandomState>;

type Part<V> = CachePadded<Mutex<Lists<V>>>;

struct Lists<V> {
    recent: List<V>,
    kept: List<V>,
}

pub(super) struct Table<V> {
    /// A power of two of them, each under its own lock.
    parts: Box<[Part<V>]>,
    part_capacity: usize,
    hasher: RandomState,
}

impl<V: Value> Table<V> {
    pub(super) fn new(capacity: usize) -> Self {
        let count = 1 << (capacity / MIN_PART_CAPACITY).clamp(1, MAX_PARTS).ilog2();
        let hasher = RandomState::default();
        let list = || List::with_hasher(hasher.clone());
        let parts =
            (0..count).map(|_| Part::new(Mutex::new(Lists { recent: list(), kept: list() })));
        Self { parts: parts.collect(), part_capacity: (capacity / count).max(1), hasher }
    }

    /// Runs `visit` on the key's entry, under its lock.
    #[inline]
    pub(super) fn with<T>(
        &self,
        key: &Key,
        now: u64,
        create: impl FnOnce() -> V,
        visit: impl FnOnce(&mut Entry<V>) -> T,
    ) -> T {
        let hash = self.hasher.hash_one(key);
        // The map itself uses the hash's lowest and highest bits.
        let lists = &mut *self.parts[(hash >> 32) as usize & (self.parts.len() - 1)].lock();
        let entry = 'found: {
            // A hot key is usually the last of its part to have been used, and need not move.
            if let Some((last, entry)) = lists.recent.iter_mut().next_back()
                && last == key
            {
                break 'found entry;
            }
            for list in [&mut lists.recent, &mut lists.kept] {
                let raw = list.raw_entry_mut().from_key_hashed_nocheck(hash, key);
                if let RawEntryMut::Occupied(mut entry) = raw {
                    entry.to_back();
                    break 'found entry.into_mut();
                }
            }
            lists.make_room(self.part_capacity, now);
            let new = Entry { value: create(), tally: Tally::default() };
            lists.recent.entry(key.clone()).or_insert(new)
        };
        visit(entry)
    }

    /// Visits every entry, locking a part at a time.
    pub(super) fn each(&self, mut visit: impl FnMut(&Key, &Entry<V>)) {
        for part in &self.parts {
            let lists = part.lock();
            lists.recent.iter().chain(&lists.kept).for_each(|(key, entry)| visit(key, entry));
        }
    }

    pub(super) fn len(&self) -> usize {
        self.parts.iter().map(|part| part.lock().len()).sum()
    }
}

impl<V: Value> Lists<V> {
    fn len(&self) -> usize {
        self.recent.len() + self.kept.len()
    }

    fn make_room(&mut self, capacity: usize, now: u64) {
        while self.len() >= capacity
            && let Some((key, entry)) = self.recent.pop_front()
        {
            if entry.matters(now) {
                self.kept.insert(key, entry);
                if self.kept.len() > capacity / 2 {
                    self.kept.pop_front();
                }
            }
        }
    }
}
