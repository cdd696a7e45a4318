//! Deciding on one call.

use std::sync::Arc;
use std::time::Duration;

use tower_admission::{Reason, Refusal};
use tower_request_key::Key;

use super::permit::Slot;
use super::redis::Pending;
use super::{FleetBulkhead, FleetPermit, Slots};
use crate::{Cause, FailurePolicy};

/// Nobody knows when a call will end, so this is only a polite pause.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// What the store made of a request for a slot.
pub(super) enum Answer {
    Granted(Slot),
    Full,
    Failed(Cause),
}

/// How far a request got without waiting.
pub(super) enum Step {
    Answered(Answer),
    Pending(Pending),
}

impl FleetBulkhead {
    /// Takes one of `key`'s slots until the permit is dropped, or refuses. It waits for the store,
    /// up to its deadline, but never for a slot.
    ///
    /// # Cancellation
    ///
    /// Dropping the future at any point gives back whatever it took.
    pub fn acquire(
        &self,
        key: impl Into<Key>,
    ) -> impl Future<Output = Result<FleetPermit, Refusal>> + Send {
        let key = key.into();
        async move {
            let answer = match self.begin(&key) {
                Step::Answered(answer) => answer,
                Step::Pending(pending) => pending.answer().await,
            };
            self.conclude(&key, answer)
        }
    }

    pub(super) fn begin(&self, key: &Key) -> Step {
        let limit = self.0.settings.load().max_concurrent;
        match &self.0.slots {
            Slots::Memory(slots) => Step::Answered(slots.ask(key, limit)),
            Slots::Redis(slots) => slots.ask(key, limit),
        }
    }

    pub(super) fn conclude(&self, key: &Key, answer: Answer) -> Result<FleetPermit, Refusal> {
        let (slot, cause) = match answer {
            Answer::Granted(slot) => (Ok(slot), None),
            Answer::Full => (Err(self.reason_when_full(key)), None),
            Answer::Failed(cause) => {
                (self.fall_back(key, cause).ok_or(Reason::StoreUnavailable), Some(cause))
            }
        };
        let slot = slot.map_err(|reason| self.refuse(reason, cause))?;
        self.0.monitor.record_decision(Ok(()), cause);
        Ok(FleetPermit::new(self.clone(), slot))
    }

    pub(super) fn refuse(&self, reason: Reason, cause: Option<Cause>) -> Refusal {
        self.0.monitor.record_decision(Err(reason), cause);
        let retry_after = (reason != Reason::MissingKey).then_some(RETRY_AFTER);
        Refusal::new(Arc::clone(&self.0.name), reason, retry_after)
    }

    /// A caller is to blame only for slots that its own calls fill.
    fn reason_when_full(&self, key: &Key) -> Reason {
        if *key == Key::global() || self.0.settings.load().max_concurrent == 0 {
            Reason::Full
        } else {
            Reason::CompartmentFull
        }
    }

    /// Applies the failure policy. The store learns of a slot taken here once it answers again.
    fn fall_back(&self, key: &Key, cause: Cause) -> Option<Slot> {
        let settings = self.0.settings.load();
        let ceiling = match self.0.policy {
            FailurePolicy::Refuse => return None,
            // A full queue is our own overload, and a flood must not widen the bulkhead.
            FailurePolicy::Allow if cause != Cause::QueueFull => settings.max_concurrent,
            FailurePolicy::Allow | FailurePolicy::Local => settings.share(),
        };
        match &self.0.slots {
            Slots::Memory(slots) => slots.take_unasked(key, ceiling),
            Slots::Redis(slots) => slots.take_unasked(key, ceiling),
        }
    }
}
