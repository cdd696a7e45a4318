//! The core: who holds permits and who waits for them. It knows no protocol and runs no timer.
//!
//! All the rules are in the [`Scheduler`], plain single-threaded code behind one lock. While nobody
//! waits, the scheduler lends its spare permits to the [`FastLane`], one atomic word from which calls
//! without a key take them and to which they return them. Whoever takes the lock first closes the
//! lane and books what happened there, so the scheduler always decides on exact numbers. The lane
//! stays closed while anyone waits, which is why nobody jumps the queue and no release goes unseen.
//!
//! A waiter is handed its permits by whoever releases them, and collects them at its next poll. One
//! that leaves in between releases them as any holder does. Wakers run after the lock is released.

mod fast_lane;
mod ledger;
mod list;
#[cfg(test)]
mod loom_tests;
mod queue;
mod scheduler;
pub(crate) mod sync;

use std::task::Waker;

use self::{fast_lane::FastLane, sync::Mutex};
pub(crate) use self::{
    ledger::{CompartmentId, UNKEYED},
    queue::Ticket,
    scheduler::{Arrival, Scheduler},
};
use crate::config::Limits;

pub(crate) struct Permits {
    fast_lane: FastLane,
    scheduler: Mutex<Scheduler>,
}

impl Permits {
    pub(crate) fn new(limits: Limits) -> Self {
        let mut scheduler = Scheduler::new(limits);
        Self { fast_lane: FastLane::new(scheduler.lend()), scheduler: Mutex::new(scheduler) }
    }

    /// Takes permits for a call without a key. After `false`, ask the scheduler.
    #[inline]
    pub(crate) fn take_fast(&self, weight: usize) -> bool {
        self.fast_lane.take(weight)
    }

    #[inline]
    pub(crate) fn release(&self, compartment: CompartmentId, weight: usize) {
        if compartment != UNKEYED || !self.fast_lane.give(weight) {
            self.locked(|scheduler| scheduler.release(compartment, weight));
        }
    }

    #[inline(never)]
    pub(crate) fn locked<T>(&self, action: impl FnOnce(&mut Scheduler) -> T) -> T {
        let mut scheduler = self.scheduler.lock();
        if scheduler.has_lent() {
            let (spare, calls) = self.fast_lane.close();
            scheduler.recall(spare, calls);
        }
        let result = action(&mut scheduler);
        if let Some(spare) = scheduler.lend() {
            self.fast_lane.open(spare);
        }
        let wakers = scheduler.take_wakers();
        drop(scheduler);
        wakers.into_iter().for_each(Waker::wake);
        result
    }
}
