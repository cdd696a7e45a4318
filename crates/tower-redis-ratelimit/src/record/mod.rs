//! A key's usage, and the algorithms that act on it.
//!
//! Everything here exists twice: in Rust, and in `lua/` for Redis. The Rust runs `MemoryStore`,
//! reads the copies that Redis sends back, and is the model that the Lua is tested against.

mod apply;
mod bucket;
mod counter;
pub(crate) mod name;
mod op;
pub(crate) mod script;
mod section;
mod sliding;
#[cfg(test)]
mod tests;
pub(crate) mod wire;

use std::ops::RangeInclusive;

use smallvec::SmallVec;

pub(crate) use op::{Effect, NEVER, Op};
use section::{Rule, Section};

use crate::usage::{Standing, Usage, Usages};
use crate::{Algorithm, Quota};

/// What one limiter knows about one key. It holds usage, never configuration.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Record {
    /// Drawn at random when the record is made, or is found to have lost writes.
    pub(crate) generation: u64,
    /// Grows with every write; in Redis, by as much as the write charges.
    pub(crate) version: u64,
    pub(crate) updated: u64,
    /// When Redis lets the record go.
    pub(crate) expires: u64,
    pub(crate) reset_at: u64,
    pub(crate) blocked_until: u64,
    /// When the block was last set or lifted.
    blocked_at: u64,
    /// The latest turn given to a waiting request. Nobody goes before it.
    turn: u64,
    sections: SmallVec<[Section; 1]>,
}

/// The terms on which a record is read or changed.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Terms<'a> {
    pub(crate) algorithm: Algorithm,
    pub(crate) quotas: &'a [Quota],
    pub(crate) now: u64,
}

impl Record {
    /// When a request of `cost` fits, if nothing else is admitted first.
    #[inline]
    pub(crate) fn ready_at(&self, terms: Terms<'_>, cost: u64) -> u64 {
        let clock = self.clock(terms.now);
        let mut ready = clock.max(self.blocked_until);
        for quota in terms.quotas {
            ready = ready.max(Rule::of(terms.algorithm, quota).ready_at(
                self.section(quota),
                clock,
                cost,
            ));
        }
        ready
    }

    /// As `ready_at`, counting only the quotas whose usage is exact. Nothing fits before then.
    pub(crate) fn known_ready_at(&self, terms: Terms<'_>, cost: u64) -> u64 {
        let clock = self.clock(terms.now);
        terms.quotas.iter().fold(clock.max(self.blocked_until), |ready, quota| {
            let exact = self.tells_usage(Terms { quotas: &[*quota], ..terms });
            let section = self.section(quota).filter(|_| exact);
            ready.max(Rule::of(terms.algorithm, quota).ready_at(section, clock, cost))
        })
    }

    /// How each quota stands.
    pub(crate) fn usage(&self, terms: Terms<'_>) -> Usages {
        let mut all = Usages::new();
        self.write_usage(terms, &mut all);
        all
    }

    /// Appends how each quota stands.
    #[inline]
    pub(crate) fn write_usage(&self, terms: Terms<'_>, all: &mut Usages) {
        let clock = self.clock(terms.now);
        for quota in terms.quotas {
            let rule = Rule::of(terms.algorithm, quota);
            let (used, more_at, empty_at) =
                self.section(quota).map_or((0, 0, 0), |section| rule.outlook(section, clock));
            let [more_in, full_in] = [more_at, empty_at].map(|time| time.saturating_sub(terms.now));
            all.push(Usage { quota: *quota, capacity: rule.capacity, used, more_in, full_in });
        }
    }

    pub(crate) fn standing(&self, terms: Terms<'_>) -> Standing {
        let blocked_for = self.blocked_until.saturating_sub(terms.now);
        Standing { usage: self.usage(terms), blocked_for }
    }

    /// How much a sliding window has booked for a stretch of time that is at or near its end.
    pub(crate) fn booked(&self, quota: &Quota, times: &RangeInclusive<u64>) -> u64 {
        let newest_first =
            self.section(quota).into_iter().flat_map(|section| section.slices.iter().rev());
        let late = newest_first.take_while(|slice| slice.time >= *times.start());
        late.filter(|slice| times.contains(&slice.time)).map(|slice| slice.amount).sum()
    }

    /// Whether anything in the record still counts.
    pub(crate) fn is_live(&self, now: u64) -> bool {
        self.blocked_until > now || self.sections.iter().any(|section| section.expires > now)
    }

    /// Whether `usage` is exact. A log's summary lists its oldest entries and lumps the rest, so
    /// once the listed ones have expired it may overstate.
    pub(crate) fn tells_usage(&self, terms: Terms<'_>) -> bool {
        self.lumped(terms).all(|(quota, section)| {
            let last_listed = section.slices.iter().nth_back(1);
            last_listed.is_some_and(|entry| entry.time + quota.window > terms.now)
        })
    }

    /// Whether `ready_at` is exact, which on a log's summary it is if the lump can stay.
    #[inline]
    pub(crate) fn tells_ready(&self, terms: Terms<'_>, cost: u64) -> bool {
        self.lumped(terms)
            .all(|(quota, section)| cost > quota.limit || section.carry <= quota.limit - cost)
    }

    #[inline]
    fn lumped<'a>(&'a self, terms: Terms<'a>) -> impl Iterator<Item = (&'a Quota, &'a Section)> {
        let logs = if terms.algorithm == Algorithm::SlidingLog { terms.quotas } else { &[] };
        logs.iter().filter_map(move |quota| {
            let lumped = |section: &&Section| section.carry > 0 && section.expires > terms.now;
            Some((quota, self.section(quota).filter(lumped)?))
        })
    }

    /// The time that the sections stand at. It never runs backwards, and booked turns push it ahead.
    #[inline]
    fn clock(&self, now: u64) -> u64 {
        now.max(self.updated).max(self.turn)
    }

    #[inline]
    fn section(&self, quota: &Quota) -> Option<&Section> {
        let id = quota.section_id();
        self.sections.iter().find(|section| section.id == id)
    }
}
