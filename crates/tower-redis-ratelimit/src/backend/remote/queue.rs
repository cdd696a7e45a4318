//! A lane's waiting work, and how it merges into one call.

use std::collections::VecDeque;

use smallvec::SmallVec;
use tokio::sync::{oneshot, watch};

use super::{Shared, pending};
use crate::backend::verdict::Verdict;
use crate::quota::MAX_AMOUNT;
use crate::record::Op;
use crate::usage::Standing;
use crate::{Quota, Quotas, StoreError};

/// Bounds how long one call keeps Redis busy. Any number of like requests make one operation.
const MAX_OPS: usize = 128;

pub(super) struct Job {
    pub(super) quotas: Quotas,
    pub(super) op: Op,
    pub(super) waiter: Waiter,
    pub(super) queued_at: u64,
}

impl Job {
    /// A job that nobody waits for.
    pub(super) fn correction(shared: &Shared, quotas: Quotas, op: Op, now: u64) -> Self {
        Self { quotas, op, waiter: Waiter::Nobody(Unsettled::new(shared)), queued_at: now }
    }
}

pub(super) enum Waiter {
    Request(oneshot::Sender<Result<Verdict, StoreError>>),
    Operator(oneshot::Sender<Result<Standing, StoreError>>),
    /// A request that was told of its deadline's passing.
    Expired,
    Nobody(Unsettled),
}

impl Waiter {
    /// Whether this job holds one of the store's places for waiting requests.
    pub(super) fn is_somebody(&self) -> bool {
        !matches!(self, Self::Nobody(_))
    }

    /// Gives a request its verdict, which comes back if nobody is there to hear it.
    #[inline]
    pub(super) fn tell(self, verdict: Verdict) -> Option<Verdict> {
        match self {
            Self::Request(sender) => sender.send(Ok(verdict)).err()?.ok(),
            _ => Some(verdict),
        }
    }

    pub(super) fn has_left(&self) -> bool {
        match self {
            Self::Request(sender) => sender.is_closed(),
            Self::Operator(sender) => sender.is_closed(),
            Self::Expired => true,
            Self::Nobody(_) => false,
        }
    }
}

/// Counts a lease or a correction until it is dropped, so that a shutdown can wait for it.
pub(super) struct Unsettled(watch::Sender<usize>);

impl Unsettled {
    pub(super) fn new(shared: &Shared) -> Self {
        Self::counted_in(&shared.unsettled)
    }

    fn counted_in(count: &watch::Sender<usize>) -> Self {
        count.send_modify(|count| *count += 1);
        Self(count.clone())
    }
}

impl Clone for Unsettled {
    fn clone(&self) -> Self {
        Self::counted_in(&self.0)
    }
}

impl Drop for Unsettled {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

/// The jobs that left in one call, all under the same quotas.
pub(super) struct Batch {
    pub(super) jobs: VecDeque<Job>,
    /// A `Take` stands for as many jobs as its count, and every other operation for one.
    pub(super) ops: SmallVec<[Op; 1]>,
    pub(super) sent: u64,
}

#[derive(Default)]
pub(super) struct Queue {
    waiting: VecDeque<Job>,
    flying: Option<Box<Batch>>,
    /// How many jobs, waiting or flying, will make room for requests.
    corrections: usize,
}

fn makes_room(job: &Job) -> bool {
    match job.op {
        Op::Release { unspent, .. } => unspent > 0,
        Op::Refund { .. } | Op::Reset | Op::Unblock => true,
        _ => false,
    }
}

impl Queue {
    pub(super) fn push(&mut self, job: Job) {
        self.corrections += usize::from(makes_room(&job));
        // Most lanes never hold more than one job, and a hot one about as many as are flying.
        if self.waiting.capacity() == 0 {
            self.waiting.reserve_exact(self.flying.as_ref().map_or(1, |batch| batch.jobs.len()));
        }
        self.waiting.push_back(job);
    }

    pub(super) fn push_front(&mut self, job: Job) {
        self.corrections += usize::from(makes_room(&job));
        self.waiting.push_front(job);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.waiting.len()
    }

    /// When the request that has waited longest was queued.
    pub(super) fn oldest_request(&self) -> Option<u64> {
        let jobs = self.flying.iter().flat_map(|batch| &batch.jobs).chain(&self.waiting);
        let waits = |job: &&Job| matches!(job.waiter, Waiter::Request(_));
        jobs.filter(waits).map(|job| job.queued_at).min()
    }

    /// Ends the wait of the requests that were queued by `time`.
    pub(super) fn expire(&mut self, time: u64) {
        let error = pending::timed_out();
        for job in self.flying.iter_mut().flat_map(|batch| &mut batch.jobs).chain(&mut self.waiting)
        {
            if job.queued_at <= time
                && matches!(job.waiter, Waiter::Request(_))
                && let Waiter::Request(sender) = std::mem::replace(&mut job.waiter, Waiter::Expired)
            {
                let _ = sender.send(Err(error.clone()));
            }
        }
    }

    pub(super) fn has_somebody(&self) -> bool {
        self.waiting.iter().any(|job| job.waiter.is_somebody())
    }

    pub(super) fn asks_for_lease(&self) -> bool {
        self.waiting.iter().any(|job| matches!(job.op, Op::Lease { .. }))
    }

    /// Whether what is known of the record is about to be too pessimistic.
    #[inline]
    pub(super) fn has_corrections(&self) -> bool {
        self.corrections > 0
    }

    /// Adds a debt to one that was queued just before, if `op` is one and there is one.
    pub(super) fn add_to_debt(&mut self, quotas: &[Quota], op: Op) -> bool {
        match (self.waiting.back_mut(), op) {
            (
                Some(Job { op: Op::Force { amount }, quotas: same, .. }),
                Op::Force { amount: more },
            ) if same.as_slice() == quotas => {
                *amount = (*amount + more).min(MAX_AMOUNT);
                true
            }
            _ => false,
        }
    }

    /// Takes the first waiting job, if `answer` can settle it here and now.
    pub(super) fn answer_first<T>(
        &mut self,
        answer: impl FnOnce(&Job) -> Option<T>,
    ) -> Option<(Job, T)> {
        let answer = answer(self.waiting.front()?)?;
        Some((self.waiting.pop_front()?, answer))
    }

    /// Merges the waiting jobs that share the first one's quotas into a batch, in their order.
    /// Returns the batch, and how many jobs were dropped because their callers had left.
    pub(super) fn depart(&mut self, now: u64) -> (Option<&Batch>, usize) {
        let mut jobs = std::mem::take(&mut self.waiting);
        let before = jobs.len();
        jobs.retain(|job| {
            let left = job.waiter.has_left();
            self.corrections -= usize::from(left && makes_room(job));
            !left
        });
        let dropped = before - jobs.len();
        let Some(quotas) = jobs.front().map(|first| first.quotas.clone()) else {
            return (None, dropped);
        };
        if jobs.iter().any(|job| job.quotas != quotas) {
            (jobs, self.waiting) = jobs.into_iter().partition(|job| job.quotas == quotas);
        }
        let mut ops = SmallVec::new();
        let merged = jobs.iter().take_while(|job| merge(&mut ops, job, now)).count();
        for job in jobs.drain(merged..).rev() {
            self.waiting.push_front(job);
        }
        (Some(self.flying.insert(Box::new(Batch { jobs, ops, sent: now }))), dropped)
    }

    /// Takes the batch that was flying.
    pub(super) fn land(&mut self) -> Option<Box<Batch>> {
        let batch = self.flying.take()?;
        if self.corrections > 0 {
            self.corrections -= batch.jobs.iter().filter(|job| makes_room(job)).count();
        }
        Some(batch)
    }

    /// Takes every waiting job. Nothing may be flying.
    pub(super) fn take_waiting(&mut self) -> VecDeque<Job> {
        self.corrections = 0;
        std::mem::take(&mut self.waiting)
    }
}

/// Adds a job to a call's operations, unless the call is full.
fn merge(ops: &mut SmallVec<[Op; 1]>, job: &Job, now: u64) -> bool {
    let full = ops.len() == MAX_OPS;
    match (ops.last_mut(), job.op) {
        (Some(Op::Take { cost, count, wait: 0 }), Op::Take { cost: same, wait: 0, .. })
            if *cost == same =>
        {
            *count += 1;
        }
        _ if full => return false,
        (_, Op::Release { unspent, spent, until, age, reset_at }) => {
            let age = age + now.saturating_sub(job.queued_at);
            ops.push(Op::Release { unspent, spent, until, age, reset_at });
        }
        (_, op) => ops.push(op),
    }
    true
}
