//! Waiting for Redis, up to the deadline.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};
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
        &mut self,
        backend: &Backend,
        key: &Key,
        ask: &Ask<'_>,
        deadline: &mut Option<Instant>,
        verdict: &mut Verdict,
    ) {
        let Backend::Remote(remote) = backend else { return };
        let (clock, limit) = (&remote.shared.clock, remote.shared.store.options().timeout);
        let deadline = *deadline.get_or_insert_with(|| clock.instant(self.queued_at) + limit);
        remote.watch_reconnections();
        loop {
            if let Err(error) =
                await_into(&mut self.answer, deadline, |heard| *verdict = heard).await
            {
                let part = self
                    .round
                    .as_deref()
                    .map(|(round, shards)| shards.quotas(round.at, ask.quotas));
                let ask = Ask { quotas: part.as_deref().unwrap_or(ask.quotas), ..*ask };
                *verdict = self.lane.fall_back(ask, clock.now(), error.cause());
            }
            match self
                .round
                .take()
                .and_then(|rest| rest.0.resume(&rest.1, *ask, clock.now(), verdict))
            {
                Some(next) => *self = next,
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
    await_into(&mut answer, deadline, |heard| heard).await
}

/// Gives the answer straight to `take`, which spares a large one a copy for each layer of futures.
async fn await_into<T, U>(
    answer: &mut Answer<T>,
    deadline: Instant,
    mut take: impl FnMut(T) -> U,
) -> Result<U, StoreError> {
    let (mut timer, mut in_grace) = (pin!(sleep_until(deadline)), false);
    poll_fn(|cx| {
        match Pin::new(&mut *answer).poll(cx) {
            Poll::Ready(Ok(Ok(heard))) => return Poll::Ready(Ok(take(heard))),
            Poll::Ready(Ok(Err(error))) => return Poll::Ready(Err(error)),
            Poll::Ready(Err(_)) => {
                return Poll::Ready(Err(StoreError::unknown(
                    Cause::Unavailable,
                    "the store's tasks have stopped",
                )));
            }
            Poll::Pending => ready!(timer.as_mut().poll(cx)),
        }
        if !std::mem::replace(&mut in_grace, true) {
            timer.as_mut().reset(Instant::now() + deadline.elapsed().clamp(GRACE.0, GRACE.1));
            ready!(timer.as_mut().poll(cx));
        }
        Poll::Ready(Err(StoreError::unknown(
            Cause::Timeout,
            "Redis did not answer within the deadline",
        )))
    })
    .await
}
