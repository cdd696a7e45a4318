//! One server: the calls that wait for it, and whether it can be used.
//!
//! Its [`driver`] keeps a connection open and runs a [`session`] on it, which sends the calls as
//! [`flight`]s. The breaker opens when the [`watchdog`] finds a reply overdue, or when connecting
//! or a [`probe`] fails; probes close it again.

mod bell;
mod driver;
mod flight;
mod probe;
mod session;
mod watchdog;

use std::collections::VecDeque;
use std::mem;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, RwLock};
use tokio::sync::oneshot;

use self::bell::Bell;
pub(super) use self::driver::spawn_driver;
pub(super) use self::flight::Parcel;
#[cfg(fuzzing)]
pub(super) use self::flight::redirect_target;
use super::connection::Address;
use super::diagnosis;
use super::shared::Shared;
use crate::store::StoreError;

/// Someone who waits in `verify`.
type Verifier = oneshot::Sender<Result<(), StoreError>>;

pub(super) struct Node {
    /// `None` for the stand-in that holds calls until the real nodes are known.
    pub(super) address: Option<Address>,
    /// The slots that it serves, on a Cluster.
    pub(super) slots: Mutex<Vec<RangeInclusive<u16>>>,
    /// Whether a redirect has led here since the routes were last replaced.
    pub(super) redirected_to: AtomicBool,
    inbox: Mutex<Inbox>,
    bell: Arc<Bell>,
    status: RwLock<Status>,
}

#[derive(Default)]
struct Inbox {
    parcels: VecDeque<Parcel>,
    verifiers: Vec<Verifier>,
    retired: bool,
}

#[derive(Default)]
struct Status {
    breaker: Breaker,
    /// Whether it has, or takes over, records that were in use before.
    has_history: bool,
}

#[derive(Default)]
enum Breaker {
    /// Calls wait for the first connection.
    #[default]
    Untried,
    Closed,
    Open(StoreError),
}

impl Node {
    pub(super) fn new(address: Option<Address>) -> Arc<Self> {
        Arc::new(Self {
            address,
            slots: Mutex::default(),
            redirected_to: AtomicBool::new(false),
            inbox: Mutex::default(),
            bell: Arc::default(),
            status: RwLock::default(),
        })
    }

    /// Queues `parcel`, or gives it back if this node has been retired.
    pub(super) fn post(&self, parcel: Parcel) -> Result<(), Parcel> {
        let mut inbox = self.inbox.lock();
        if inbox.retired {
            return Err(parcel);
        }
        inbox.parcels.push_back(parcel);
        // The driver comes back by itself for as long as it has left something behind.
        let was_empty = inbox.parcels.len() == 1;
        drop(inbox);
        if was_empty {
            self.bell.ring();
        }
        Ok(())
    }

    /// Asks for a probe. The sender is dropped if this node is retired first.
    pub(super) fn verify(&self) -> oneshot::Receiver<Result<(), StoreError>> {
        let (verifier, verdict) = oneshot::channel();
        self.await_probe(verifier);
        verdict
    }

    fn await_probe(&self, verifier: Verifier) {
        let mut inbox = self.inbox.lock();
        if !inbox.retired {
            inbox.verifiers.retain(|verifier| !verifier.is_closed());
            inbox.verifiers.push(verifier);
        }
        drop(inbox);
        self.bell.ring();
    }

    /// Ends the driver, and returns what it had not sent.
    pub(super) fn retire(&self) -> VecDeque<Parcel> {
        let inbox =
            mem::replace(&mut *self.inbox.lock(), Inbox { retired: true, ..Inbox::default() });
        self.bell.ring();
        inbox.parcels
    }

    fn is_retired(&self) -> bool {
        self.inbox.lock().retired
    }

    fn take_verifiers(&self) -> Vec<Verifier> {
        mem::take(&mut self.inbox.lock().verifiers)
    }

    /// Why the breaker is open, if it is.
    pub(super) fn fault(&self) -> Option<StoreError> {
        match &self.status.read().breaker {
            Breaker::Open(fault) => Some(fault.clone()),
            Breaker::Untried | Breaker::Closed => None,
        }
    }

    pub(super) fn is_usable(&self) -> bool {
        matches!(self.status.read().breaker, Breaker::Closed)
    }

    /// Notes that this node has taken over records from another.
    pub(super) fn take_over(&self, shared: &Shared) {
        let mut status = self.status.write();
        status.has_history = true;
        let usable = matches!(status.breaker, Breaker::Closed);
        drop(status);
        if usable {
            shared.monitor.usable(true);
        }
    }

    fn open_breaker(&self, shared: &Shared, error: &StoreError, verifiers: Vec<Verifier>) {
        let fault = diagnosis::unsent(error);
        self.status.write().breaker = Breaker::Open(fault.clone());
        shared.review_health();
        shared.doubt.notify_one();
        for verifier in verifiers {
            let _ = verifier.send(Err(fault.clone()));
        }
        self.bell.ring();
    }

    /// Opens the stand-in's breaker, because the real nodes could not be found.
    #[cfg(any(feature = "cluster", feature = "sentinel"))]
    pub(super) fn not_found(&self, shared: &Shared, error: &StoreError) {
        self.open_breaker(shared, error, self.take_verifiers());
    }

    fn close_breaker(&self, shared: &Shared) {
        let closed = Status { breaker: Breaker::Closed, has_history: true };
        let before = mem::replace(&mut *self.status.write(), closed);
        shared.review_health();
        shared.monitor.usable(before.has_history);
    }

    /// Fails the waiting calls if the breaker is open.
    fn turn_away(&self, shared: &Shared) {
        if let Some(fault) = self.fault() {
            let parcels = mem::take(&mut self.inbox.lock().parcels);
            parcels.into_iter().for_each(|parcel| parcel.fail(shared, &fault));
        }
    }

    /// Whether a node without slots is still needed.
    pub(super) fn was_redirected_to(&self) -> bool {
        self.redirected_to.swap(false, Ordering::Relaxed)
    }
}
