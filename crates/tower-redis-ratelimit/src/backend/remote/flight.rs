//! A lane's call to Redis: what leaves, and what becomes of the reply.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::chores::{self, Phase};
use super::known::Known;
use super::lane::{Lane, State};
use super::queue::{Batch, Job, Queue, Waiter};
use crate::backend::verdict::{Ask, Place, Ruling, Verdict};
use crate::clock::{SECOND, epoch_micros};
use crate::record::wire::{Reply, Request};
use crate::record::{Effect, Op, Record, Terms, script};
use crate::store::redis::call::{Call, Script};
use crate::usage::Usages;
use crate::{Cause, FailurePolicy, Quotas, Source, StoreError};

/// How long a correction waits for Redis to come back.
const PATIENCE: u64 = 600 * SECOND;

impl Call for Lane {
    fn script(&self) -> &'static Script {
        script::of(self.shared.algorithm)
    }

    fn record(&self) -> &[u8] {
        &self.name
    }

    fn slot(&self) -> u16 {
        self.slot
    }

    fn depart(&self, argument: &mut Vec<u8>) -> bool {
        let (shared, options) = (&*self.shared, self.shared.store.options());
        let state = &mut *self.state.lock();
        let now = shared.clock.now();
        if let Some(leases) = &mut state.leases {
            leases.release_finished(&mut state.queue, now);
            leases.ask_for_more(shared, &mut state.queue, now);
        }
        let (batch, dropped) = state.queue.depart(now);
        self.free_places(dropped);
        let Some((batch, first)) = batch.and_then(|batch| Some((batch, batch.jobs.front()?)))
        else {
            state.submitted = false;
            return false;
        };
        let request = Request {
            algorithm: shared.algorithm,
            now: options.clock.as_ref().map_or(0, |clock| epoch_micros(clock()).max(1)),
            nonce: fastrand::u64(1..1 << 52),
            seen: state
                .known
                .as_ref()
                .filter(|_| options.repair)
                .and_then(|known| known.unexpired(now)),
            repair: state.repairing,
            quotas: first.quotas.as_slice(),
            ops: &batch.ops,
        };
        request.encode(argument);
        true
    }

    fn arrive(self: Arc<Self>, reply: Result<&[u8], StoreError>) {
        let state = &mut *self.state.lock();
        let now = self.shared.clock.now();
        let batch = state.queue.land();
        let ops = batch.as_ref().map_or(&[][..], |batch| &batch.ops);
        let mut go_on = true;
        match (reply.and_then(|bytes| self.decode(bytes, ops, state.repairing)), batch) {
            (Ok(Reply::Done { now: ran_at, effects, record }), Some(batch)) => {
                state.repairing = false;
                self.learn(state, &batch, record, ran_at, now);
                self.answer(state, *batch, &effects, now);
            }
            (Ok(_), batch) => {
                state.repairing = true;
                batch
                    .into_iter()
                    .flat_map(|batch| batch.jobs)
                    .rev()
                    .for_each(|job| state.queue.push_front(job));
            }
            (Err(error), batch) => {
                let sent = batch.is_some();
                let jobs = batch.map_or_else(|| state.queue.take_waiting(), |batch| batch.jobs);
                self.fail(state, jobs, &error, sent && error.may_have_run(), now);
                // Corrections alone wait for the next round of chores.
                go_on = state.queue.has_somebody();
            }
        }
        if let Some(leases) = &mut state.leases {
            leases.release_unusable(&self.shared, state.known.as_ref(), &mut state.queue, now);
        }
        state.submitted = false;
        if go_on && !state.queue.is_empty() {
            self.submit(state);
        }
        chores::tend(&self, state);
    }
}

impl Lane {
    fn decode(&self, bytes: &[u8], ops: &[Op], repairing: bool) -> Result<Reply, StoreError> {
        match Reply::decode(bytes, ops) {
            Some(Reply::Lost) if repairing => None,
            reply => reply,
        }
        .ok_or_else(|| {
            let name = String::from_utf8_lossy(&self.name);
            StoreError::unknown(
                Cause::BadRecord,
                format!(
                    "{name} holds a foreign value: delete it, or give the store another prefix"
                ),
            )
        })
    }

    fn learn(&self, state: &mut State, batch: &Batch, record: Record, ran_at: u64, now: u64) {
        let Some(quotas) = batch.jobs.front().map(|first| first.quotas.clone()) else { return };
        // Tokens that other instances hold may come back within a lease's life.
        let recheck = match self.shared.lease_life(quotas.as_slice()) {
            0 => self.shared.recheck,
            life => self.shared.recheck.min(life / 2),
        };
        let (sent, recheck_at) = (batch.sent, now + recheck);
        state.known = Some(Known { record, quotas, ran_at, sent, received: now, recheck_at });
    }

    /// Hands each job of a batch its part of the effects.
    fn answer(self: &Arc<Self>, state: &mut State, batch: Batch, effects: &[Effect], now: u64) {
        let State { known: Some(known), leases, queue, .. } = state else { return };
        let (algorithm, quotas) = (self.shared.algorithm, known.quotas.as_slice());
        let held_before = leases.as_ref().map_or(0, |leases| leases.held(now));
        let mut usage = Usages::new();
        known.write_usage(algorithm, quotas, now, held_before, &mut usage);
        if let Some(leases) = leases {
            leases.note_usage(known, &usage);
        }
        // Each request sees the usage as it stood after its own charge.
        let charged = |(op, effect): (&Op, &Effect)| match *op {
            Op::Take { cost, .. } => cost.saturating_mul(effect.granted),
            _ => effect.granted,
        };
        let mut later = batch.ops.iter().zip(effects).map(charged).fold(0, u64::saturating_add);
        let (mut jobs, mut answered) = (batch.jobs.into_iter(), 0);
        for (op, effect) in batch.ops.iter().zip(effects) {
            let (cost, count) =
                if let Op::Take { cost, count, .. } = *op { (cost, count) } else { (0, 1) };
            for (job, place) in jobs.by_ref().take(count as usize).zip(0..) {
                answered += usize::from(job.waiter.is_somebody());
                match job.waiter {
                    waiter @ (Waiter::Request(_) | Waiter::Expired) => {
                        let own = match place < effect.granted {
                            // Where a run was cut short, its time is that of the refused.
                            true if count > 1 => Effect { granted: 1, time: known.ran_at },
                            true => *effect,
                            false => Effect { granted: 0, ..*effect },
                        };
                        later = later.saturating_sub(cost.saturating_mul(own.granted));
                        let ruling = Ruling::of(own, &known.record, known.ran_at, Place::Store);
                        let mut verdict = Verdict {
                            ruling,
                            source: Source::Store,
                            usage: Usages::from_slice(&usage),
                        };
                        verdict
                            .usage
                            .iter_mut()
                            .for_each(|usage| usage.used = usage.used.saturating_sub(later));
                        if let Some(unheard) = waiter.tell(verdict) {
                            self.take_back(queue, job.quotas, &unheard, cost, now);
                        }
                    }
                    Waiter::Operator(sender) => {
                        let terms = Terms { algorithm, quotas, now: known.ran_at };
                        let _ = sender.send(Ok(known.record.standing(terms)));
                    }
                    Waiter::Nobody(unsettled) => {
                        if let (Op::Lease { .. }, Some(leases)) = (op, &mut *leases) {
                            leases.add(known, *effect, unsettled);
                        }
                    }
                }
            }
        }
        self.free_places(answered + self.answer_from_leases(state, now));
    }

    /// Under the `refuse` policy a request that stopped waiting was not served, so it costs nothing.
    /// Its refund goes first, or the requests behind it would be refused for its charge.
    fn take_back(&self, queue: &mut Queue, quotas: Quotas, unheard: &Verdict, cost: u64, now: u64) {
        let Ruling::Admit(booking) = unheard.ruling else { return };
        if self.shared.failure.policy == FailurePolicy::Refuse {
            for op in booking.refunds(self.shared.algorithm, &unheard.usage, cost) {
                queue.push_front(Job::correction(&self.shared, quotas.clone(), op, now));
            }
        }
    }

    /// Serves the requests that queued while a lease was on its way. Returns how many.
    fn answer_from_leases(&self, state: &mut State, now: u64) -> usize {
        let State { leases: Some(leases), known: Some(known), queue, .. } = state else { return 0 };
        let mut spend = |job: &Job| match job.op {
            Op::Take { cost, wait, .. } if !job.waiter.has_left() => {
                let ask = Ask { quotas: job.quotas.as_slice(), cost, wait, explain: true };
                let mut verdict = Verdict::default();
                leases
                    .spend(self.shared.algorithm, known, ask, now, &mut verdict)
                    .then_some(verdict)
            }
            _ => None,
        };
        let mut answered = 0;
        while let Some((job, verdict)) = queue.answer_first(&mut spend) {
            answered += 1;
            job.waiter.tell(verdict);
        }
        answered
    }

    /// Tells the waiters of an error, and keeps the corrections that can safely be sent again.
    fn fail(
        &self,
        state: &mut State,
        jobs: VecDeque<Job>,
        error: &StoreError,
        may_have_run: bool,
        now: u64,
    ) {
        state.repairing = false;
        if error.cause() == Cause::BadRecord && self.shared.warnings.is_due() {
            tracing::warn!(limiter = &*self.shared.name, "{error}");
        }
        let retry = !may_have_run && *self.shared.phase.borrow() != Phase::Dropped;
        self.free_places(jobs.iter().filter(|job| job.waiter.is_somebody()).count());
        for job in jobs.into_iter().rev() {
            match (job.waiter, job.op) {
                (Waiter::Request(sender), _) => drop(sender.send(Err(error.clone()))),
                (Waiter::Operator(sender), _) => drop(sender.send(Err(error.clone()))),
                (Waiter::Expired, _) | (Waiter::Nobody(_), Op::Lease { .. } | Op::Peek) => {}
                (waiter, _) if retry && now < job.queued_at + PATIENCE => {
                    state.queue.push_front(Job { waiter, ..job });
                }
                _ => self.shared.give_up(error),
            }
        }
    }

    fn free_places(&self, count: usize) {
        if count > 0 {
            self.shared.store.queued().fetch_sub(count, Ordering::Relaxed);
        }
    }
}
