//! Tokens that this instance has paid for in Redis, and spends without asking.

use smallvec::SmallVec;

use super::Shared;
use super::chores::Phase;
use super::demand::Demand;
use super::known::Known;
use super::queue::{Job, Queue, Unsettled, Waiter};
use crate::backend::verdict::{Ask, Booking, Place, Ruling, Verdict};
use crate::record::{Effect, Op};
use crate::usage::Usage;
use crate::{Algorithm, Quota, Quotas, Source};

/// A lease lives for at most one part in this many of a window. Until it is released it counts as
/// spent at its end, and a longer one would hold back too much of the quota.
const WINDOW_SHARE: u64 = 20;
/// A lease's life in this many steps is as fine as the sliding window's slices.
const STEPS: u64 = 5;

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
    left: u64,
    /// When it was granted and when it ends, on Redis's clock.
    from: u64,
    until: u64,
    reset_at: u64,
    /// On our clock, and never later than `until`.
    expires: u64,
    /// When the tokens went, oldest first, so that a sliding window can book them about then.
    spent: SmallVec<[Spent; 6]>,
    unsettled: Unsettled,
}

#[derive(Debug, Clone, Copy, Default)]
struct Spent {
    first: u64,
    last: u64,
    tokens: u64,
}

impl Lease {
    /// Spends tokens. Those within `step` of each other are booked together.
    #[inline]
    fn spend(&mut self, tokens: u64, now: u64, step: u64) {
        self.left -= tokens;
        match self.spent.last_mut().filter(|spent| now <= spent.first.saturating_add(step)) {
            Some(spent) => {
                (spent.last, spent.tokens) = (spent.last.max(now), spent.tokens + tokens)
            }
            None => self.spent.push(Spent { first: now, last: now, tokens }),
        }
    }

    /// Takes tokens back, as if they were the oldest, which leaves the rest booked late enough.
    fn put_back(&mut self, mut tokens: u64) {
        for spent in &mut self.spent {
            let taken = tokens.min(spent.tokens);
            (tokens, spent.tokens, self.left) =
                (tokens - taken, spent.tokens - taken, self.left + taken);
        }
    }

    /// Queues the operations that end the lease at the front, so that the requests behind them can
    /// have its tokens.
    fn release(self, queue: &mut Queue, now: u64) {
        let Self { quotas, mut left, until, reset_at, mut spent, unsettled, .. } = self;
        if spent.is_empty() {
            spent.push(Spent::default());
        }
        for Spent { last, tokens, .. } in spent {
            let (unspent, age) = (std::mem::take(&mut left), now.saturating_sub(last));
            let op = Op::Release { unspent, spent: tokens, until, age, reset_at };
            let waiter = Waiter::Nobody(unsettled.clone());
            queue.push_front(Job { quotas: quotas.clone(), op, waiter, queued_at: now });
        }
    }
}

#[derive(Default)]
pub(super) struct Leases {
    /// Oldest first. A top-up overlaps the lease before it.
    open: Vec<Lease>,
    /// The quotas of the latest request, and the traffic under them.
    quotas: Option<Quotas>,
    demand: Demand,
    /// Whether a request set off the next call. One that only returns a lease takes no new one.
    wanted: bool,
    /// The newest lease is topped up when it is this old or this low. Zero once that is under way.
    top_up_at: u64,
    low: u64,
}

impl Leases {
    #[inline]
    pub(super) fn note_demand(&mut self, shared: &Shared, ask: Ask<'_>, now: u64) {
        if self.quotas.as_ref().is_none_or(|quotas| quotas.as_slice() != ask.quotas) {
            self.quotas = Some(Quotas::checked(ask.quotas));
            self.demand = Demand::new(shared.lease_life(ask.quotas));
        }
        self.demand.note_request(ask.cost, now);
    }

    /// Learns from a reply how much of the quota the fleet has left.
    pub(super) fn note_usage(&mut self, known: &Known, usage: &[Usage]) {
        if self.quotas.as_ref() == Some(&known.quotas) {
            // A full sliding window frees quota as fast as the fleet takes it. That room is spoken for.
            let lately = known.ran_at.saturating_sub(self.demand.life / 2)..=known.ran_at;
            let room = |usage: &Usage| {
                usage.remaining().saturating_sub(known.record.booked(&usage.quota, &lately))
            };
            self.demand.note_room(usage.iter().map(room).min().unwrap_or(0), known.received);
        }
    }

    /// Has the next call ask for a lease, if one is needed by then.
    pub(super) fn want_more(&mut self) {
        self.wanted = true;
    }

    /// Admits a request from the oldest lease that can pay for it. Says whether one could.
    #[inline]
    pub(super) fn spend(
        &mut self,
        algorithm: Algorithm,
        known: &Known,
        ask: Ask<'_>,
        now: u64,
        verdict: &mut Verdict,
    ) -> bool {
        let usable = |lease: &&mut Lease| {
            lease.left >= ask.cost && now < lease.expires && lease.quotas.as_slice() == ask.quotas
        };
        let Some(lease) = self.open.iter_mut().find(usable) else { return false };
        let sliding = algorithm == Algorithm::SlidingWindow;
        lease.spend(ask.cost, now, if sliding { self.demand.life / STEPS } else { u64::MAX });
        let Lease { from, until: to, reset_at, .. } = *lease;
        let booking = Booking { place: Place::Lease, shard: 0, from, to, reset_at, wait: 0 };
        (verdict.ruling, verdict.source) = (Ruling::Admit(booking), Source::Lease);
        known.write_usage(algorithm, ask.quotas, now, self.held(now), &mut verdict.usage);
        true
    }

    /// Returns refunded tokens to their lease, if that has not been released.
    pub(super) fn put_back(&mut self, booking: Booking, amount: u64) -> bool {
        let own = |lease: &&mut Lease| (lease.from, lease.until) == (booking.from, booking.to);
        self.open.iter_mut().find(own).map(|lease| lease.put_back(amount)).is_some()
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
            (self.top_up_at, self.wanted) = (0, true);
        }
        due
    }

    #[inline]
    fn runs_out(&self, now: u64) -> bool {
        now >= self.top_up_at || self.open.last().is_none_or(|newest| newest.left <= self.low)
    }

    /// Adds a lease to the departing call, if the key is busy and its tokens are running out.
    pub(super) fn ask_for_more(&mut self, shared: &Shared, queue: &mut Queue, now: u64) {
        let Some(quotas) = self.quotas.as_ref().filter(|_| self.wanted) else { return };
        let running_out =
            self.runs_out(now) || self.open.last().is_some_and(|lease| lease.quotas != *quotas);
        let (want, life) = (self.demand.want(), self.demand.life);
        if want > 1
            && running_out
            && !queue.asks_for_lease()
            && *shared.phase.borrow() == Phase::Running
        {
            queue.push(Job::correction(shared, quotas.clone(), Op::Lease { want, life }, now));
        }
        self.wanted = false;
    }

    /// Takes in the lease that the call behind `known` was granted.
    pub(super) fn add(&mut self, known: &Known, effect: Effect, unsettled: Unsettled) {
        if effect.granted == 0 {
            return;
        }
        // Counted from before the script ran, it cannot outlast its booking.
        let life = effect.time.saturating_sub(known.ran_at).min(self.demand.life);
        (self.top_up_at, self.low) = (known.sent + self.demand.life * 7 / 8, effect.granted / 5);
        self.open.push(Lease {
            quotas: known.quotas.clone(),

            left: effect.granted,
            from: known.ran_at,
            until: effect.time,
            reset_at: known.record.reset_at,
            expires: known.sent + life,
            spent: SmallVec::new(),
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
        self.open.extract_if(.., |lease| over(lease)).for_each(|lease| lease.release(queue, now));
    }
}
