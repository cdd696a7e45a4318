//! Decides on the records of a `MemoryStore`, in place.

use std::sync::Arc;

use tower_request_key::Key;

use super::failure::{Failure, LocalCount};
use super::table::{Entry, Table, Value};
use super::tally::Tally;
use super::verdict::{Ask, Place, Verdict};
use super::{Change, Settlement};
use crate::record::{Op, Record, Terms};
use crate::usage::Standing;
use crate::{Algorithm, Cause, MemoryStore, Quota, Source, StoreError};

/// The records that all the limiters of one name and algorithm share.
pub(crate) struct Records(Table<Record>);

impl Records {
    pub(crate) fn new(capacity: usize) -> Self {
        Self(Table::new(capacity))
    }
}

impl Value for Record {
    fn is_held(&self, now: u64) -> bool {
        self.blocked_until > now
    }
}

impl Value for LocalCount {
    fn is_held(&self, _now: u64) -> bool {
        false
    }
}

pub(crate) struct Embedded {
    store: MemoryStore,
    algorithm: Algorithm,
    failure: Arc<Failure>,
    records: Arc<Records>,
    /// Each limiter's own, as each instance's would be.
    local: Table<LocalCount>,
}

impl Embedded {
    pub(crate) fn new(
        store: MemoryStore,
        name: &str,
        algorithm: Algorithm,
        failure: Arc<Failure>,
    ) -> Self {
        let (records, local) = (store.records(name, algorithm), Table::new(store.capacity()));
        Self { store, algorithm, failure, records, local }
    }

    #[inline]
    pub(super) fn take(&self, key: &Key, ask: Ask<'_>, verdict: &mut Verdict) {
        let terms = self.terms(ask.quotas);
        self.with_record(key, terms, |Entry { value: record, tally }| {
            if self.store.is_available() {
                verdict.decide(record, terms, ask, Place::Store, Source::Store);
            } else {
                *verdict = self.fall_back(key, record, terms, ask);
            }
            tally.count_request();
            tally.note(verdict, terms.now);
        });
    }

    #[cold]
    fn fall_back(&self, key: &Key, seen: &Record, terms: Terms<'_>, ask: Ask<'_>) -> Verdict {
        self.local.with(key, terms.now, LocalCount::default, |local| {
            self.failure.decide(Some(seen), &mut local.value, terms, ask, Cause::Unavailable)
        })
    }

    /// A correction is booked even while the store is unavailable, since Redis would get it later.
    pub(super) fn settle(&self, key: &Key, settlement: Settlement<'_>) {
        let Settlement { booking, quotas, usage, change } = settlement;
        let terms = self.terms(quotas);
        match change {
            Change::More(amount) => self.with_record(key, terms, |entry| {
                if booking.place == Place::Local {
                    self.local.with(key, terms.now, LocalCount::default, |local| {
                        self.failure.add_debt(Some(&entry.value), &mut local.value, terms, amount);
                    });
                }
                entry.value.apply(terms, Op::Force { amount });
            }),
            Change::Less(amount) if booking.place == Place::Local => {
                self.local.with(key, terms.now, LocalCount::default, |local| {
                    self.failure.refund(&mut local.value, terms, booking, usage, amount);
                });
            }
            Change::Less(amount) => self.with_record(key, terms, |entry| {
                for op in booking.refunds(self.algorithm, usage, amount) {
                    entry.value.apply(terms, op);
                }
            }),
        }
    }

    pub(super) fn run(&self, key: &Key, quotas: &[Quota], op: Op) -> Result<Standing, StoreError> {
        self.store.check_available()?;
        let terms = self.terms(quotas);
        Ok(self.with_record(key, terms, |entry| {
            entry.value.apply(terms, op);
            entry.value.standing(terms)
        }))
    }

    pub(super) fn keys(&self) -> usize {
        self.records.0.len()
    }

    pub(super) fn each_tally(&self, mut visit: impl FnMut(&Key, &Tally, u64)) {
        let now = self.store.now();
        self.records.0.each(|key, entry| visit(key, &entry.tally, now));
    }

    #[inline]
    fn terms<'a>(&self, quotas: &'a [Quota]) -> Terms<'a> {
        Terms { algorithm: self.algorithm, quotas, now: self.store.now() }
    }

    #[inline]
    fn with_record<T>(
        &self,
        key: &Key,
        terms: Terms<'_>,
        visit: impl FnOnce(&mut Entry<Record>) -> T,
    ) -> T {
        self.records.0.with(key, terms.now, Record::default, visit)
    }
}
