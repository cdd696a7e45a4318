//! Waiting for Redis, up to the deadline.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Poll, ready};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};
use tower_request_key::Key;

use super::shards::{Round, Shards};
use crate::backend::Backend;
use crate::backend::tally::Tally;
use crate::backend::verdict::{Ask, Verdict};
use crate::{Cause, StoreError};

pub(super) type Answer<T> = oneshot::Receiver<Result<T, StoreError>>;

/// A request's place in a lane's queue. If it is dropped before the call leaves, it costs nothing.
pub(super) struct Ticket {
    pub(super) answer: Answer<Verdict>,
    pub(super) queued_at: u64,
    /// Whether the lane ends the wait at the deadline. That spares each of a hot key's requests a
    /// timer, which all threads would contend for.
    pub(super) watched: bool,
}

pub(crate) struct Pending {
    pub(super) ticket: Ticket,
    /// The shards still to try.
    pub(super) round: Option<Box<(Round, Shards)>>,
}

impl Pending {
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
        remote.watch_reconnections();
        loop {
            let Ticket { answer, queued_at, watched } = &mut self.ticket;
            let own_timer = !*watched || deadline.is_some();
            let deadline = *deadline.get_or_insert_with(|| clock.instant(*queued_at) + limit);
            let timer = own_timer.then_some(deadline);
            if let Err(error) = await_into(answer, timer, |heard| *verdict = heard).await {
                let (at, now) = (self.round.as_ref().map_or(0, |rest| rest.0.at), clock.now());
                *verdict = remote.with_entry(key, now, |entry| {
                    entry.value.fall_back(at, *ask, now, error.cause())
                });
            }
            let Some(rest) = self.round.take() else { break };
            let (round, shards) = *rest;
            let Some(next) = round.resume(&shards, *ask, clock.now(), verdict) else { break };
            *self = next;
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
    await_into(&mut answer, Some(deadline), |heard| heard).await
}

/// Gives the answer straight to `take`, which spares a large one a copy for each layer of futures.
async fn await_into<T, U>(
    answer: &mut Answer<T>,
    deadline: Option<Instant>,
    mut take: impl FnMut(T) -> U,
) -> Result<U, StoreError> {
    let (mut timer, mut in_grace) = (pin!(deadline.map(sleep_until)), false);
    poll_fn(|cx| {
        match Pin::new(&mut *answer).poll(cx) {
            Poll::Ready(Ok(Ok(heard))) => return Poll::Ready(Ok(take(heard))),
            Poll::Ready(Ok(Err(error))) => return Poll::Ready(Err(error)),
            Poll::Ready(Err(_)) => {
                let stopped = "the store's tasks have stopped";
                return Poll::Ready(Err(StoreError::unknown(Cause::Unavailable, stopped)));
            }
            Poll::Pending => {}
        }
        let Some(mut timer) = timer.as_mut().as_pin_mut() else { return Poll::Pending };
        ready!(timer.as_mut().poll(cx));
        if !std::mem::replace(&mut in_grace, true) {
            let end = Instant::now() + grace(timer.deadline());
            timer.as_mut().reset(end);
            ready!(timer.poll(cx));
        }
        Poll::Ready(Err(timed_out()))
    })
    .await
}

/// When a deadline has passed, a reply may be in the socket or on its way through our own tasks.
/// It gets this long to come through: the longer, the later that the timer itself fired.
pub(super) fn grace(deadline: Instant) -> Duration {
    deadline.elapsed().clamp(Duration::from_millis(1), Duration::from_millis(20))
}

pub(super) fn timed_out() -> StoreError {
    StoreError::unknown(Cause::Timeout, "Redis did not answer within the deadline")
}
