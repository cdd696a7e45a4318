//! The life of one connection: sends calls and probes, takes replies, and works the breaker.

use std::collections::VecDeque;
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use redis::{Pipeline, RedisResult, Value};
use tokio::time::{Instant, Sleep, sleep};

use super::flight::{Flight, Parcel};
use super::watchdog::{Moment, Watchdog};
use super::{Node, Verifier, probe};
use crate::store::redis::connection::{Address, Link};
use crate::store::redis::diagnosis;
use crate::store::redis::shared::Shared;
use crate::store::{Cause, StoreError};

/// Calls in one pipeline: enough to share the cost of a write, and few enough that Redis works on
/// one pipeline while we work on the replies to another.
const MAX_FLIGHT: usize = 64;

/// Calls that Redis may owe a reply. The rest wait here, where they can still merge or expire.
const MAX_IN_FLIGHT: usize = 1024;

const PROBE_INTERVAL: Duration = Duration::from_millis(50);

/// Probes in a row that must pass within the timeout to close the breaker.
const PROBES_TO_CLOSE: u8 = 3;

/// How long a node that has been replaced may take over the replies that it still owes.
const FAREWELL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Calls wait for the first probe.
    Trial,
    Serving,
    /// The breaker is open.
    Recovering {
        passed: u8,
    },
    /// Nothing more is sent. The session ends with its last reply.
    Ending,
}

/// A pipeline that awaits its replies.
struct Sent {
    at: Moment,
    /// `None` for a probe.
    flight: Option<Flight>,
}

pub(super) struct Session<'a> {
    shared: &'a Arc<Shared>,
    node: &'a Node,
    address: &'a Address,
    link: Link,
    phase: Phase,
    sent: VecDeque<Sent>,
    replies: FuturesOrdered<BoxFuture<'static, RedisResult<Vec<Value>>>>,
    in_flight: usize,
    watchdog: Watchdog,
    /// Since when Redis has owed a reply and sent none.
    silent_since: Moment,
    probe_wanted: bool,
    probing: bool,
    next_probe: Pin<Box<Sleep>>,
    verifiers: Vec<Verifier>,
    stepped_aside: bool,
    boarding: Vec<Parcel>,
    spare: Vec<Flight>,
}

impl<'a> Session<'a> {
    pub(super) fn new(
        shared: &'a Arc<Shared>,
        node: &'a Node,
        address: &'a Address,
        link: Link,
        verifiers: Vec<Verifier>,
    ) -> Self {
        let watchdog = Watchdog::new(shared.options.timeout);
        let mut session = Self {
            shared,
            node,
            address,
            link,
            phase: node.fault().map_or(Phase::Trial, |_| Phase::Recovering { passed: 0 }),
            sent: VecDeque::new(),
            replies: FuturesOrdered::new(),
            in_flight: 0,
            silent_since: watchdog.now(),
            watchdog,
            probe_wanted: false,
            probing: false,
            next_probe: Box::pin(sleep(PROBE_INTERVAL)),
            verifiers,
            stepped_aside: false,
            boarding: Vec::new(),
            spare: Vec::new(),
        };
        session.send_probe();
        session
    }

    /// Ready when the connection is of no more use.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.link.drive(cx);
        self.receive(cx);
        let inbox = self.node.inbox.lock();
        let (waiting, retired) = (inbox.parcels.len(), inbox.retired);
        self.probe_wanted |= !inbox.verifiers.is_empty();
        drop(inbox);

        if waiting > 0 && self.sent.is_empty() {
            self.link.check();
        }
        if retired || (self.link.is_closed() && self.sent.is_empty()) {
            self.phase = Phase::Ending;
        }
        if self.phase != Phase::Serving {
            self.node.turn_away(self.shared);
        }
        if self.phase == Phase::Ending && self.sent.is_empty() {
            return Poll::Ready(());
        }
        if self.phase != Phase::Ending && !self.link.is_closed() {
            if self.phase == Phase::Serving && waiting > 0 {
                self.send_calls(cx, waiting);
            }
            if self.probe_wanted && !self.probing && self.next_probe.poll_unpin(cx).is_ready() {
                self.send_probe();
                cx.waker().wake_by_ref();
            }
        }
        if self.watchdog.ticked(cx, !self.sent.is_empty()) {
            return self.judge_silence(retired);
        }
        Poll::Pending
    }

    fn send_calls(&mut self, cx: &mut Context<'_>, waiting: usize) {
        if let Some(oldest) = self.sent.front() {
            // When replies come steadily but late, the delay may be our own backlog. Once that has
            // drained, the next pipeline shows how slow Redis itself is.
            if self.in_flight >= MAX_IN_FLIGHT || self.watchdog.is_overdue(oldest.at) {
                return;
            }
            // Redis has work, so the tasks that are ready to run may as well add their calls.
            if waiting < MAX_FLIGHT && !mem::replace(&mut self.stepped_aside, true) {
                return self.node.bell.step_aside();
            }
        }
        self.stepped_aside = false;
        let mut inbox = self.node.inbox.lock();
        let count = inbox.parcels.len().min(MAX_FLIGHT);
        self.boarding.extend(inbox.parcels.drain(..count));
        drop(inbox);

        let mut flight = self.spare.pop().unwrap_or_default();
        self.boarding.drain(..).for_each(|parcel| flight.board(parcel));
        if flight.len() == 0 {
            self.spare.push(flight);
        } else {
            self.in_flight += flight.len();
            let pipeline = flight.pack(self.shared.options.multi_key_calls);
            self.send(pipeline, Some(flight));
            // Onto the wire now, so that Redis starts on it while the next is packed.
            self.receive(cx);
            self.link.drive(cx);
        }
        cx.waker().wake_by_ref();
    }

    fn send_probe(&mut self) {
        self.verifiers.append(&mut self.node.take_verifiers());
        (self.probing, self.probe_wanted) = (true, false);
        self.send(probe::commands(self.shared, self.node), None);
    }

    fn send(&mut self, pipeline: Pipeline, flight: Option<Flight>) {
        let at = self.watchdog.now();
        if self.sent.is_empty() {
            self.silent_since = at;
        }
        self.sent.push_back(Sent { at, flight });
        let mut sender = self.link.sender();
        let replies =
            async move { sender.send_packed_commands(&pipeline, 0, pipeline.len()).await };
        self.replies.push_back(replies.boxed());
    }

    fn receive(&mut self, cx: &mut Context<'_>) {
        while let Poll::Ready(Some(replies)) = self.replies.poll_next_unpin(cx) {
            let Some(Sent { at, flight }) = self.sent.pop_front() else { return };
            self.silent_since = self.watchdog.now();
            self.in_flight -= flight.as_ref().map_or(0, Flight::len);
            let latency = self.silent_since.time - at.time;
            let replies = replies.map_err(|error| {
                self.link.close();
                lost(self.address, &error)
            });
            match (flight, replies) {
                (Some(mut flight), Ok(replies)) => {
                    self.shared.monitor.time_round_trip(latency);
                    self.probe_wanted |= flight.land(self.shared, self.address, &replies);
                    if self.spare.len() < MAX_IN_FLIGHT / MAX_FLIGHT {
                        self.spare.push(flight);
                    }
                }
                (Some(flight), Err(error)) => flight.fail(self.shared, &error),
                (None, Ok(replies)) => {
                    let prompt =
                        latency <= self.shared.options.timeout || self.watchdog.is_recent(at);
                    self.judge_probe(probe::verdict(self.shared, self.address, &replies), prompt);
                }
                // Whether the node is at fault shows when it is connected to again.
                (None, Err(_)) if self.phase == Phase::Serving => self.phase = Phase::Ending,
                (None, Err(error)) => self.judge_probe(Err(error), false),
            }
        }
    }

    fn judge_probe(&mut self, verdict: Result<(), StoreError>, prompt: bool) {
        self.probing = false;
        self.next_probe.as_mut().reset(Instant::now() + PROBE_INTERVAL);
        match (self.phase, verdict) {
            (Phase::Ending, _) => {}
            // A new connection may reach another server, or log in with new credentials.
            (_, Err(error)) => self.open_breaker(&error, Phase::Ending),
            (Phase::Recovering { .. }, Ok(())) if !prompt => {
                self.open_breaker(&self.too_slow(), Phase::Recovering { passed: 0 });
            }
            (Phase::Recovering { passed }, Ok(())) if passed + 1 < PROBES_TO_CLOSE => {
                self.phase = Phase::Recovering { passed: passed + 1 };
                self.probe_wanted = true;
            }
            (_, Ok(())) => {
                if mem::replace(&mut self.phase, Phase::Serving) != Phase::Serving {
                    self.node.close_breaker(self.shared);
                }
                for verifier in self.verifiers.drain(..) {
                    let _ = verifier.send(Ok(()));
                }
            }
        }
    }

    fn judge_silence(&mut self, retired: bool) -> Poll<()> {
        if self.sent.is_empty() {
            self.link.check();
            return Poll::Pending;
        }
        if self.watchdog.is_recent(self.silent_since) {
            return Poll::Pending;
        }
        self.shared.doubt.notify_one();
        let silence = self.silent_since.time.elapsed();
        let overdue = self.watchdog.is_overdue(self.silent_since);
        if overdue && matches!(self.phase, Phase::Trial | Phase::Serving) {
            self.open_breaker(&self.too_slow(), Phase::Recovering { passed: 0 });
        } else if (overdue && silence >= self.shared.options.max_silence())
            || (retired && silence >= FAREWELL)
        {
            let error = self.too_slow();
            if !retired {
                self.open_breaker(&error, Phase::Ending);
            }
            self.abandon(&error);
            return Poll::Ready(());
        }
        Poll::Pending
    }

    fn open_breaker(&mut self, error: &StoreError, phase: Phase) {
        self.phase = phase;
        self.probe_wanted = true;
        self.node.open_breaker(self.shared, error, mem::take(&mut self.verifiers));
    }

    fn too_slow(&self) -> StoreError {
        let timeout = humantime::format_duration(self.shared.options.timeout);
        let detail = format!("Redis at {} did not answer within {timeout}", self.address);
        StoreError::unknown(Cause::Timeout, detail)
    }

    fn abandon(&mut self, error: &StoreError) {
        for flight in self.sent.drain(..).filter_map(|sent| sent.flight) {
            flight.fail(self.shared, error);
        }
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.abandon(&StoreError::unknown(Cause::Unavailable, "the store's tasks were stopped"));
        self.verifiers.drain(..).for_each(|verifier| self.node.await_probe(verifier));
    }
}

/// Whatever the reason, what was sent on a connection that broke may have run.
fn lost(address: &Address, error: &redis::RedisError) -> StoreError {
    match diagnosis::of_connection(address, error) {
        known if known.cause() == Cause::Misconfigured => {
            StoreError::unknown(Cause::Misconfigured, known.to_string())
        }
        _ => StoreError::unknown(
            Cause::Unavailable,
            format!("the connection to Redis at {address} was lost"),
        ),
    }
}
