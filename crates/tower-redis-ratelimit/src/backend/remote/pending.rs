//! Waiting for Redis, up to the deadline.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, timeout, timeout_at};
use tower_request_key::Key;

use super::lane::Lane;
use super::shards::{Round, Shards};
use crate::backend::Backend;
use crate::backend::tally::Tally;
use crate::backend::verdict::{Ask, Verdict};
use crate::{Cause, StoreError};

/// When a deadline passes, a reply may be in the socket or on its way through our own tasks. It
/// gets this long to come through: the longer, the later that the timer itself fired.
const GRACE: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(20));

pub(super) type Answer<T> = oneshot::Receiver<Result<T, StoreError>>;

/// A request that is in a lane's queue. If this is dropped before the call leaves, it costs nothing.
pub(crate) struct Pending {
    lane: Arc<Lane>,
    answer: Answer<Verdict>,
    queued_at: u64,
    /// The shards still to try.
    round: Option<Box<(Round, Shards)>>,
}

impl Pending {
    pub(super) fn new(
        lane: &Arc<Lane>,
        answer: Answer<Verdict>,
        queued_at: u64,
        round: Option<Box<(Round, Shards)>>,
    ) -> Self {
        Self { lane: Arc::clone(lane), answer, queued_at, round }
    }

    /// Waits for the verdict. The first wait of a request sets its `deadline`.
    pub(crate) async fn finish(
        mut self,
        backend: &Backend,
        key: &Key,
        ask: Ask<'_>,
        deadline: &mut Option<Instant>,
        verdict: &mut Verdict,
    ) {
        let Backend::Remote(remote) = backend else { return };
        let (clock, limit) = (&remote.shared.clock, remote.shared.store.options().timeout);
        let deadline = *deadline.get_or_insert_with(|| clock.instant(self.queued_at) + limit);
        remote.watch_reconnections();
        loop {
            let Self { lane, answer, round, .. } = self;
            *verdict = await_answer(answer, deadline).await.unwrap_or_else(|error| {
                let part =
                    round.as_deref().map(|(round, shards)| shards.quotas(round.at, ask.quotas));
                let ask = Ask { quotas: part.as_deref().unwrap_or(ask.quotas), ..ask };
                lane.fall_back(ask, clock.now(), error.cause())
            });
            match round.and_then(|rest| rest.0.resume(&rest.1, ask, clock.now(), verdict)) {
                Some(next) => self = next,
                None => break,
            }
        }
        if Tally::concerns(verdict) {
            let now = clock.now();
            remote.with_entry(key, now, |entry| entry.tally.note(verdict, now));
        }
    }
}

pub(crate) async fn await_answer<T>(
    mut answer: Answer<T>,
    deadline: Instant,
) -> Result<T, StoreError> {
    let heard = match timeout_at(deadline, &mut answer).await {
        Ok(heard) => Ok(heard),
        Err(_) => Box::pin(timeout(deadline.elapsed().clamp(GRACE.0, GRACE.1), &mut answer)).await,
    };
    match heard {
        Ok(Ok(answer)) => answer,
        Ok(Err(_)) => {
            Err(StoreError::unknown(Cause::Unavailable, "the store's tasks have stopped"))
        }
        Err(_) => {
            Err(StoreError::unknown(Cause::Timeout, "Redis did not answer within the deadline"))
        }
    }
}
