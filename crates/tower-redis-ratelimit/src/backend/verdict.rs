//! A request for quota, and the answer to it.

use crate::record::{Effect, NEVER, Op, Record, Terms};
use crate::usage::{Usage, Usages};
use crate::{Algorithm, Quota, Source};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Ask<'a> {
    pub(crate) quotas: &'a [Quota],
    pub(crate) cost: u64,
    /// How far ahead the request's turn may be.
    pub(crate) wait: u64,
    /// Whether a refusal must come with the usage.
    pub(crate) explain: bool,
}

impl Ask<'_> {
    #[inline]
    pub(super) fn op(&self) -> Op {
        Op::Take { cost: self.cost, count: 1, wait: self.wait }
    }
}

/// A verdict is large, so the steps that answer at once fill in the caller's, which starts out as
/// that of an unlimited request.
#[derive(Debug, Clone)]
pub(crate) struct Verdict {
    pub(crate) ruling: Ruling,
    pub(crate) source: Source,
    /// One entry a quota, unless the ask did not need it. `usage()` tells if the numbers are known.
    pub(crate) usage: Usages,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Ruling {
    Admit(Booking),
    /// Over the quota, for this many microseconds if the request can ever fit.
    Refuse(Option<u64>),
    /// Refused only because the store gave no answer.
    Shed(Option<u64>),
}

/// Where an admitted request was charged, which is what a refund needs to know.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Booking {
    pub(crate) place: Place,
    pub(crate) shard: u32,
    /// The store's time of the charge. A lease's tokens end up anywhere from `from` to `to`.
    pub(crate) from: u64,
    pub(crate) to: u64,
    /// The record's last reset at the time. A later one voids the refund.
    pub(crate) reset_at: u64,
    /// How long the request must wait for its turn.
    pub(crate) wait: u64,
}

/// With the shard it fills a word: padding makes every move of a verdict measurably slower.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Place {
    /// Not charged, or not known to be.
    #[default]
    Nowhere,
    Store,
    Lease,
    /// The count that the `local` failure policy keeps.
    Local,
}

impl Ruling {
    /// The ruling on one request that `record` admitted or refused, at `now`, with `effect`.
    #[inline]
    pub(super) fn of(effect: Effect, record: &Record, now: u64, place: Place) -> Self {
        let Effect { granted, time } = effect;
        if granted == 0 {
            return Self::refuse_until(time, now);
        }
        let wait = time.saturating_sub(now.max(record.updated));
        let reset_at = record.reset_at;
        Self::Admit(Booking { place, shard: 0, from: time, to: time, reset_at, wait })
    }

    #[inline]
    pub(super) fn refuse_until(ready: u64, now: u64) -> Self {
        Self::Refuse((ready < NEVER).then(|| ready.saturating_sub(now)))
    }
}

impl Default for Verdict {
    #[inline]
    fn default() -> Self {
        Self {
            ruling: Ruling::Admit(Booking::default()),
            source: Source::Unlimited,
            usage: Usages::new(),
        }
    }
}

impl Verdict {
    /// Decides on a record that is at hand.
    #[inline]
    pub(super) fn decide(
        &mut self,
        record: &mut Record,
        terms: Terms<'_>,
        ask: Ask<'_>,
        place: Place,
        source: Source,
    ) {
        let effect = record.take(terms, ask.cost, 1, ask.wait);
        (self.ruling, self.source) = (Ruling::of(effect, record, terms.now, place), source);
        record.write_usage(terms, &mut self.usage);
    }

    /// A verdict given without knowing the usage.
    pub(crate) fn blind(
        ruling: Ruling,
        source: Source,
        algorithm: Algorithm,
        quotas: &[Quota],
    ) -> Self {
        let usage = quotas.iter().map(|quota| Usage::unused(*quota, algorithm.capacity(quota)));
        Self { ruling, source, usage: usage.collect() }
    }

    /// Each quota's usage, or nothing if that is unknown.
    #[inline]
    pub(crate) fn usage(&self) -> &[Usage] {
        match self.ruling {
            Ruling::Admit(Booking { place: Place::Nowhere, .. }) | Ruling::Shed(_) => &[],
            _ => &self.usage,
        }
    }

    /// The quotas that `cost` did not fit.
    pub(crate) fn violated(&self, cost: u64) -> impl Iterator<Item = &Usage> {
        let refused = matches!(self.ruling, Ruling::Refuse(_));
        self.usage.iter().filter(move |usage| refused && usage.used + cost > usage.capacity)
    }
}

impl Booking {
    /// The operations that give `amount` of this charge back. `usage` is what the charge left.
    pub(super) fn refunds(
        self,
        algorithm: Algorithm,
        usage: &[Usage],
        amount: u64,
    ) -> impl Iterator<Item = Op> {
        let Self { from, to, reset_at, place, .. } = self;
        let refund = move |level, only| Op::Refund { amount, from, to, level, reset_at, only };
        // Each bucket has a level of its own. That of a leased token is unknown, but at least itself.
        let apart = algorithm == Algorithm::TokenBucket && place != Place::Lease;
        let each = usage.iter().zip(1..).map(move |(usage, only)| refund(usage.used, only));
        each.filter(move |_| apart).chain((!apart).then(|| refund(amount, 0)))
    }
}
