//! Tokens that this instance has paid for in Redis, and spends without asking.

use std::collections::VecDeque;

use super::Shared;
use super::chores::Phase;
use super::known::Known;
use super::queue::{Job, Queue, Unsettled, Waiter};
use crate::backend::verdict::{Ask, Booking, Place, Ruling, Verdict};
use crate::quota::MAX_AMOUNT;
use crate::record::{Effect, Op};
use crate::{Algorithm, Quota, Quotas, Source};

/// A lease lives for at most one part in this many of a window. Until it is released it counts as
/// spent at its end, and a longer one would hold back too much of the quota.
const WINDOW_SHARE: u64 = 20;
/// A key with fewer requests than this in a lease's life is quiet, and takes no lease.
const BUSY: u64 = 4;

impl Shared {
    /// How long a lease lives under these quotas. Zero means that there are no leases.
    pub(super) fn lease_life(&self, quotas: &[Quota]) -> u64 {
        let windows =
            quotas.iter().filter(|q| self.algorithm != Algorithm::TokenBucket || q.ends != 0);
        windows.fold(self.tuning.lease, |life, quota| life.min(quota.window / WINDOW_SHARE))
    }
}

struct Lease {
    quotas: Quotas,
    granted: u64,
    left: u64,
    /// When it was granted and when it ends, on Redis's clock.
    from: u64,
    until: u64,
    reset_at: u64,
    /// On our clock, and never later than `until`.
    expires: u64,
    last_spent: u64,
    unsettled: Unsettled,
}

#[derive(Debug, Default, Clone, Copy)]
struct Demand {
    requests: u64,
    tokens: u64,
}

#[derive(Default)]
pub(super) struct Leases {
    /// Oldest first. A top-up overlaps the lease before it.
    open: VecDeque<Lease>,
    /// The quotas of the latest request, and a lease's life under them.
    quotas: Option<Quotas>,
    life: u64,
    /// What was asked for since `period_start`, and in the life before that.
    current: Demand,
    previous: Demand,
    period_start: u64,
    /// The newest lease is topped up when it is this old or this low. Zero once that is under way.
    top_up_at: u64,
    low: u64,
}

impl Leases {
    #[inline]
    pub(super) fn note_demand(&mut self, shared: &Shared, ask: Ask<'_>, now: u64) {
        if self.quotas.as_ref().is_none_or(|quotas| quotas.as_slice() != ask.quotas) {
            self.quotas = Some(Quotas::checked(ask.quotas));
            self.life = shared.lease_life(ask.quotas);
            (self.current, self.previous) = Default::default();
        }
        let age = now.saturating_sub(self.period_start);
        if age >= self.life {
            self.previous = if age < 2 * self.life { self.current } else { Demand::default() };
            (self.current, self.period_start) = (Demand::default(), now);
        }
        self.current.requests += 1;
        self.current.tokens = self.current.tokens.saturating_add(ask.cost);
    }

    /// Admits a request from the oldest lease that can pay for it.
    #[inline]
    pub(super) fn spend(
        &mut self,
        shared: &Shared,
        known: Option<&Known>,
        ask: Ask<'_>,
        now: u64,
    ) -> Option<Verdict> {
        let known = known?;
        let lease = self.open.iter_mut().find(|lease| {
            lease.left >= ask.cost && now < lease.expires && lease.quotas.as_slice() == ask.quotas
        })?;
        lease.left -= ask.cost;
        lease.last_spent = lease.last_spent.max(now);
        let Lease { from, until: to, reset_at, .. } = *lease;
        let ruling =
            Ruling::Admit(Booking { place: Place::Lease, shard: 0, from, to, reset_at, wait: 0 });
        let usage = known.usage(shared.algorithm, ask.quotas, now, self.held(now));
        Some(Verdict { ruling, source: Source::Lease, usage })
    }

    /// Returns refunded tokens to their lease, if that has not been released.
    pub(super) fn put_back(&mut self, booking: Booking, amount: u64) -> bool {
        let own = |lease: &&mut Lease| {
            (lease.from, lease.until) == (booking.from, booking.to)
                && lease.left + amount <= lease.granted
        };
        self.open.iter_mut().find(own).map(|lease| lease.left += amount).is_some()
    }

    /// Tokens that can still be spent.
    #[inline]
    pub(super) fn held(&self, now: u64) -> u64 {
        self.open.iter().filter(|lease| now < lease.expires).map(|lease| lease.left).sum()
    }

    /// Whether to call Redis for more. It is true once for each lease.
    #[inline]
    pub(super) fn top_up_is_due(&mut self, now: u64) -> bool {
        let due = self.top_up_at > 0 && self.runs_out(now);
        if due {
            self.top_up_at = 0;
        }
        due
    }

    #[inline]
    fn runs_out(&self, now: u64) -> bool {
        now >= self.top_up_at || self.open.back().is_none_or(|newest| newest.left <= self.low)
    }

    /// Adds a lease to the departing call, if the key is busy and its tokens are running out.
    pub(super) fn ask_for_more(&mut self, shared: &Shared, queue: &mut Queue, now: u64) {
        let Some(quotas) = &self.quotas else { return };
        let busy = self.current.requests.max(self.previous.requests) >= BUSY
            && now < self.period_start + 2 * self.life;
        let running_out =
            self.runs_out(now) || self.open.back().is_some_and(|lease| lease.quotas != *quotas);
        if busy
            && running_out
            && !queue.asks_for_lease()
            && *shared.phase.borrow() == Phase::Running
        {
            // Less than a whole life's demand, so that it is usually spent before it expires.
            let want = self.current.tokens.max(self.previous.tokens).min(MAX_AMOUNT) * 3 / 4;
            queue.push(Job::correction(
                shared,
                quotas.clone(),
                Op::Lease { want, life: self.life },
                now,
            ));
        }
    }

    /// Takes in the lease that the call behind `known` was granted.
    pub(super) fn add(&mut self, known: &Known, effect: Effect, unsettled: Unsettled) {
        if effect.granted == 0 {
            return;
        }
        // Counted from before the script ran, it cannot outlast its booking.
        let life = effect.time.saturating_sub(known.ran_at).min(self.life);
        (self.top_up_at, self.low) = (known.sent + self.life * 7 / 8, effect.granted / 5);
        self.open.push_back(Lease {
            quotas: known.quotas.clone(),
            granted: effect.granted,
            left: effect.granted,
            from: known.ran_at,
            until: effect.time,
            reset_at: known.record.reset_at,
            expires: known.sent + life,
            last_spent: known.sent,
            unsettled,
        });
    }

    /// Queues the release of spent and expired leases, to go with a call that leaves anyway.
    pub(super) fn release_finished(&mut self, queue: &mut Queue, now: u64) {
        self.release(queue, now, |lease| lease.left == 0 || now >= lease.expires);
    }

    /// Queues the releases that should not wait: of expired leases that hold tokens or have no
    /// successor, and of all leases after a block, a reset or a shutdown.
    pub(super) fn release_unusable(
        &mut self,
        shared: &Shared,
        known: Option<&Known>,
        queue: &mut Queue,
        now: u64,
    ) {
        if self.open.is_empty() {
            return;
        }
        let all = *shared.phase.borrow() != Phase::Running
            || known.is_some_and(|known| known.is_blocked(now))
            || self.open.iter().all(|lease| now >= lease.expires);
        let reset_at = known.map_or(0, |known| known.record.reset_at);
        self.release(queue, now, |lease| {
            all || lease.reset_at < reset_at || (lease.left > 0 && now >= lease.expires)
        });
    }

    /// When a lease next expires.
    pub(super) fn next_expiry(&self, now: u64) -> Option<u64> {
        self.open.iter().map(|lease| lease.expires).filter(|expires| *expires > now).min()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    fn release(&mut self, queue: &mut Queue, now: u64, over: impl Fn(&Lease) -> bool) {
        while let Some(lease) = self.open.iter().position(&over).and_then(|at| self.open.remove(at))
        {
            let op = Op::Release {
                unspent: lease.left,
                spent: lease.granted - lease.left,
                until: lease.until,
                age: now.saturating_sub(lease.last_spent),
                reset_at: lease.reset_at,
            };
            // At the front, so that the requests behind it can have the tokens.
            let waiter = Waiter::Nobody(lease.unsettled);
            queue.push_front(Job { quotas: lease.quotas, op, waiter, queued_at: now });
        }
    }
}
