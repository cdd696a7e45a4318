//! Takes a request to whatever can decide on it.

mod embedded;
mod failure;
mod remote;
mod table;
mod tally;
mod verdict;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use tower_request_key::Key;

pub(crate) use embedded::{Embedded, Records};
pub(crate) use failure::Failure;
pub use failure::FailurePolicy;
pub(crate) use remote::{Pending, Remote, Tuning, await_answer};
use tally::Tally;
pub(crate) use verdict::{Ask, Booking, Place, Ruling, Verdict};

use crate::record::Op;
use crate::usage::{Standing, Usage};
use crate::{Quota, StoreError};

/// One limiter's way to its store.
pub(crate) enum Backend {
    Embedded(Embedded),
    Remote(Remote),
}

/// A correction of an admitted request's cost.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Settlement<'a> {
    pub(crate) booking: Booking,
    pub(crate) quotas: &'a [Quota],
    /// The usage that the charge left.
    pub(crate) usage: &'a [Usage],
    pub(crate) change: Change,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Change {
    Less(u64),
    More(u64),
}

impl Backend {
    /// Fills in a fresh `verdict`, or else gives what to wait for.
    #[inline]
    pub(crate) fn take(&self, key: &Key, ask: Ask<'_>, verdict: &mut Verdict) -> Option<Pending> {
        match self {
            Self::Embedded(embedded) => embedded.take(key, ask, verdict),
            Self::Remote(remote) => return remote.take(key, ask, verdict),
        }
        None
    }

    /// Books a correction, without waiting for it.
    pub(crate) fn settle(&self, key: &Key, settlement: Settlement<'_>) {
        match self {
            Self::Embedded(embedded) => embedded.settle(key, settlement),
            Self::Remote(remote) => remote.settle(key, settlement),
        }
    }

    /// Runs an operation on all of a key's usage.
    pub(crate) async fn run(
        &self,
        key: &Key,
        quotas: &[Quota],
        op: Op,
    ) -> Result<Standing, StoreError> {
        match self {
            Self::Embedded(embedded) => embedded.run(key, quotas, op),
            Self::Remote(remote) => remote.run(key, quotas, op).await,
        }
    }

    pub(crate) async fn shutdown(&self) -> Result<(), StoreError> {
        match self {
            Self::Embedded(_) => Ok(()),
            Self::Remote(remote) => remote.shutdown().await,
        }
    }

    /// How many keys are held in memory.
    pub(crate) fn keys(&self) -> usize {
        match self {
            Self::Embedded(embedded) => embedded.keys(),
            Self::Remote(remote) => remote.keys(),
        }
    }

    pub(crate) fn most_refused(&self, count: usize) -> Vec<(Key, u64)> {
        let mut most = BinaryHeap::new();
        let offer = |key: &Key, tally: &Tally, now: u64| {
            let refusals = tally.refusals(now);
            if refusals > 0 {
                most.push((Reverse(refusals), key.clone()));
                if most.len() > count {
                    most.pop();
                }
            }
        };
        match self {
            Self::Embedded(embedded) => embedded.each_tally(offer),
            Self::Remote(remote) => remote.each_tally(offer),
        }
        most.into_sorted_vec().into_iter().map(|(Reverse(refusals), key)| (key, refusals)).collect()
    }
}
