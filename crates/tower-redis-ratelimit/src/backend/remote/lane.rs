//! Everything that this instance has to do with one record.
//!
//! A lane has at most one call to Redis under way. What arrives meanwhile waits in its queue, and
//! leaves together in the next call.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::chores::Tender;
use super::known::Known;
use super::lease::Leases;
use super::pending::{Answer, Ticket};
use super::queue::{Job, Queue, Unsettled, Waiter};
use super::{Shared, chores};
use crate::backend::failure::LocalCount;
use crate::backend::verdict::{Ask, Booking, Place, Verdict};
use crate::record::{Op, Terms};
use crate::store::redis::slot;
use crate::usage::{Standing, Usage, Usages};
use crate::{Cause, Quota, Quotas, StoreError};

/// With this many requests waiting, one task watches all their deadlines.
pub(super) const HOT: usize = 16;

pub(super) struct Lane {
    pub(super) shared: Arc<Shared>,
    pub(super) name: Box<[u8]>,
    pub(super) slot: u16,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    /// Boxed, since most keys never take a lease.
    pub(super) leases: Option<Box<Leases>>,
    pub(super) known: Option<Known>,
    pub(super) queue: Queue,
    local: LocalCount,
    /// Whether the store has this lane, to send or awaiting a reply.
    pub(super) submitted: bool,
    /// Whether the next call carries the known record, because Redis has lost it.
    pub(super) repairing: bool,
    pub(super) tender: Tender,
}

impl Lane {
    pub(super) fn new(shared: &Arc<Shared>, name: Vec<u8>) -> Arc<Self> {
        Arc::new(Self {
            shared: Arc::clone(shared),
            slot: slot::of(&name),
            name: name.into(),
            state: Mutex::default(),
        })
    }

    /// Fills in a fresh `verdict`, or else queues the request and gives where one will arrive.
    #[inline]
    pub(super) fn take(
        self: &Arc<Self>,
        ask: Ask<'_>,
        now: u64,
        verdict: &mut Verdict,
    ) -> Option<Ticket> {
        let state = &mut *self.state.lock();
        if self.shared.tuning.lease > 0 {
            let leases = state.leases.get_or_insert_default();
            leases.note_demand(&self.shared, ask, now);
            if let Some(known) = &state.known
                && leases.spend(self.shared.algorithm, known, ask, now, verdict)
            {
                if leases.top_up_is_due(now) {
                    self.submit(state);
                }
                return None;
            }
        }
        if !state.queue.has_corrections()
            && let Some(known) = &state.known
            && known.refuse(self.shared.algorithm, ask, now, verdict)
        {
            return None;
        }
        self.enqueue_request(state, ask, now, verdict)
    }

    #[inline(never)]
    fn enqueue_request(
        self: &Arc<Self>,
        state: &mut State,
        ask: Ask<'_>,
        now: u64,
        verdict: &mut Verdict,
    ) -> Option<Ticket> {
        if let Err(cause) = self.claim_place() {
            *verdict = self.decide_without_redis(state, ask, now, cause);
            return None;
        }
        if let Some(leases) = &mut state.leases {
            leases.want_more();
        }
        let (sender, answer) = oneshot::channel();
        self.enqueue(state, ask.quotas, ask.op(), Waiter::Request(sender), now);
        if state.queue.len() >= HOT {
            chores::tend(self, state);
        }
        Some(Ticket { answer, queued_at: now, watched: state.tender.is_at_work() })
    }

    /// Applies the failure policy to a request that Redis did not answer.
    pub(super) fn fall_back(&self, ask: Ask<'_>, now: u64, cause: Cause) -> Verdict {
        self.decide_without_redis(&mut self.state.lock(), ask, now, cause)
    }

    fn decide_without_redis(
        &self,
        state: &mut State,
        ask: Ask<'_>,
        now: u64,
        cause: Cause,
    ) -> Verdict {
        let terms = self.terms(state, ask.quotas, now);
        let seen = state.known.as_ref().map(|known| &known.record);
        self.shared.failure.decide(seen, &mut state.local, terms, ask, cause)
    }

    /// Queues an operation whose caller waits for the key's standing.
    pub(super) fn run(
        self: &Arc<Self>,
        quotas: &[Quota],
        op: Op,
        now: u64,
    ) -> Result<Answer<Standing>, StoreError> {
        self.shared.store.available(self.slot)?;
        self.claim_place().map_err(|cause| {
            StoreError::not_run(cause, "too many requests are already waiting for Redis")
        })?;
        let (sender, answer) = oneshot::channel();
        self.enqueue(&mut self.state.lock(), quotas, op, Waiter::Operator(sender), now);
        Ok(answer)
    }

    pub(super) fn refund(
        self: &Arc<Self>,
        quotas: &[Quota],
        booking: Booking,
        usage: &[Usage],
        amount: u64,
        now: u64,
    ) {
        let state = &mut *self.state.lock();
        if booking.place == Place::Local {
            let terms = self.terms(state, quotas, now);
            return self.shared.failure.refund(&mut state.local, terms, booking, usage, amount);
        }
        if booking.place == Place::Lease
            && state.leases.as_mut().is_some_and(|leases| leases.put_back(booking, amount))
        {
            return;
        }
        for op in booking.refunds(self.shared.algorithm, usage, amount) {
            self.correct_locked(state, quotas, op, now);
        }
    }

    /// Adds `amount` to a charge that was made in `place`.
    pub(super) fn add_debt(
        self: &Arc<Self>,
        quotas: &[Quota],
        place: Place,
        amount: u64,
        now: u64,
    ) {
        let state = &mut *self.state.lock();
        if place == Place::Local {
            let terms = self.terms(state, quotas, now);
            let seen = state.known.as_ref().map(|known| &known.record);
            self.shared.failure.add_debt(seen, &mut state.local, terms, amount);
        }
        self.correct_locked(state, quotas, Op::Force { amount }, now);
    }

    /// Queues an operation that nobody waits for. It is kept until Redis can take it.
    pub(super) fn correct(self: &Arc<Self>, quotas: &[Quota], op: Op, now: u64) {
        self.correct_locked(&mut self.state.lock(), quotas, op, now);
    }

    fn correct_locked(self: &Arc<Self>, state: &mut State, quotas: &[Quota], op: Op, now: u64) {
        if state.queue.add_to_debt(quotas, op) {
            return;
        }
        if *self.shared.unsettled.borrow() >= self.shared.store.options().max_queued {
            return self.shared.give_up("too many are already waiting for Redis");
        }
        self.enqueue(state, quotas, op, Waiter::Nobody(Unsettled::new(&self.shared)), now);
    }

    /// The usage as last seen, less what this instance holds on lease.
    pub(super) fn usage(&self, quotas: &[Quota], now: u64) -> Option<Usages> {
        let state = self.state.lock();
        let leased = state.leases.as_ref().map_or(0, |leases| leases.held(now));
        let mut usage = Usages::new();
        state.known.as_ref()?.write_usage(self.shared.algorithm, quotas, now, leased, &mut usage);
        Some(usage)
    }

    /// Whether forgetting this lane would lose a lease, a correction or a block.
    pub(super) fn is_held(&self, now: u64) -> bool {
        let state = self.state.lock();
        state.tender.is_at_work() || state.known.as_ref().is_some_and(|known| known.is_blocked(now))
    }

    /// Whether the record, as last seen, has no room now.
    pub(super) fn is_spent(&self, now: u64) -> bool {
        let state = self.state.lock();
        state.known.as_ref().is_some_and(|known| {
            let terms = self.terms(&state, known.quotas.as_slice(), now);
            known.record.ready_at(terms, 1) > terms.now
        })
    }

    fn terms<'a>(&self, state: &State, quotas: &'a [Quota], now: u64) -> Terms<'a> {
        let now = state.known.as_ref().map_or(now, |known| known.latest_time(now));
        Terms { algorithm: self.shared.algorithm, quotas, now }
    }

    /// Takes one of the store's places for waiting requests.
    fn claim_place(&self) -> Result<(), Cause> {
        let store = &self.shared.store;
        store.available(self.slot).map_err(|error| error.cause())?;
        if store.queued().fetch_add(1, Ordering::Relaxed) >= store.options().max_queued {
            store.queued().fetch_sub(1, Ordering::Relaxed);
            return Err(Cause::QueueFull);
        }
        Ok(())
    }

    fn enqueue(
        self: &Arc<Self>,
        state: &mut State,
        quotas: &[Quota],
        op: Op,
        waiter: Waiter,
        now: u64,
    ) {
        state.queue.push(Job { quotas: Quotas::checked(quotas), op, waiter, queued_at: now });
        self.submit(state);
    }

    pub(super) fn submit(self: &Arc<Self>, state: &mut State) {
        if !state.submitted {
            state.submitted = true;
            self.shared.store.submit(Arc::<Self>::clone(self));
        }
    }
}
