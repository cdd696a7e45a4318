//! A key's call to Redis: what leaves, and what becomes of the reply.

use std::mem;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use tokio::time::Instant;
use tower_request_key::Key;

use super::{Lane, RedisSlots, State, Waiter};
use crate::clock::epoch_micros;
use crate::fleet::permit::Slot;
use crate::store::redis::call::{Call, Script};
use crate::store::redis::slot;
use crate::{Cause, StoreError};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("slots.lua")));

pub(super) struct Report {
    slots: Arc<RedisSlots>,
    key: Key,
    record: Vec<u8>,
    cluster_slot: u16,
    sent: Mutex<Option<Sent>>,
}

/// What a report said when it left.
struct Sent {
    held: usize,
    waiters: Vec<Waiter>,
}

impl Report {
    pub(super) fn new(slots: &Arc<RedisSlots>, key: &Key) -> Self {
        let record = slots.names.record(key);
        Self {
            slots: Arc::clone(slots),
            key: key.clone(),
            cluster_slot: slot::of(&record),
            record,
            sent: Mutex::new(None),
        }
    }

    /// Fails while the breaker of this key's node is open.
    pub(super) fn available(&self) -> Result<(), Cause> {
        self.slots.store.available(self.cluster_slot).map_err(|error| error.cause())
    }

    /// Hands this to the store, unless that has one for the key already.
    pub(super) fn submit(self, lane: &mut Lane) {
        if !mem::replace(&mut lane.submitted, true) {
            Arc::clone(&self.slots).store.submit(Arc::new(self));
        }
    }

    /// The number of slots that a reply grants.
    fn decode(&self, reply: &[u8], wanted: usize) -> Result<usize, StoreError> {
        granted(reply, wanted).ok_or_else(|| {
            let name = String::from_utf8_lossy(&self.record);
            let advice = "delete it, or give the store another prefix";
            StoreError::not_run(Cause::BadRecord, format!("{name} holds a foreign value: {advice}"))
        })
    }

    /// Brings the lane up to date, and returns the requests to answer, of which the first few
    /// now count as holding a slot.
    fn land(&self, reply: Result<&[u8], StoreError>) -> (Vec<Waiter>, Result<usize, StoreError>) {
        let sent = self.sent.lock().take();
        let State { lanes, limit, .. } = &mut *self.slots.state.lock();
        let lane = lanes.entry(self.key.clone()).or_default();
        let Sent { held, mut waiters } =
            sent.unwrap_or_else(|| Sent { held: 0, waiters: mem::take(&mut lane.waiting) });
        let wanted = waiters.len();
        let mut granted = reply.and_then(|reply| self.decode(reply, wanted));
        self.slots.free_places(wanted);
        waiters.retain(|waiter| !waiter.is_closed());
        match &mut granted {
            Ok(granted) => {
                lane.booked = held + *granted;
                // The failure policy may have handed out slots meanwhile. If the fleet has no more
                // than it granted, they come out of the grant.
                let unasked = if *granted < wanted { lane.held.saturating_sub(held) } else { 0 };
                *granted = granted.saturating_sub(unasked).min(limit.saturating_sub(lane.held));
                lane.held += waiters.len().min(*granted);
            }
            Err(error) if error.cause() == Cause::BadRecord => lane.booked = 0,
            Err(_) => {}
        }
        lane.submitted = false;
        // After an error, only requests are worth another try before the next renewal.
        if !lane.waiting.is_empty() || (granted.is_ok() && lane.booked != lane.held) {
            Self::new(&self.slots, &self.key).submit(lane);
        } else if lane.is_idle() {
            lanes.remove(&self.key);
        }
        (waiters, granted)
    }
}

/// Reads a reply, which is a decimal number of at most `wanted`.
pub(crate) fn granted(reply: &[u8], wanted: usize) -> Option<usize> {
    str::from_utf8(reply).ok()?.parse().ok().filter(|&granted| granted <= wanted)
}

impl Call for Report {
    fn script(&self) -> &'static Script {
        &SCRIPT
    }

    fn record(&self) -> &[u8] {
        &self.record
    }

    fn slot(&self) -> u16 {
        self.cluster_slot
    }

    fn depart(&self, argument: &mut Vec<u8>) -> bool {
        let RedisSlots { store, instance, expiry, .. } = &*self.slots;
        let clock = store.options().clock.as_ref();
        let now = clock.map_or(0, |clock| (epoch_micros(clock()) / 1000).max(1));
        let state = &mut *self.slots.state.lock();
        let Some(lane) = state.lanes.get_mut(&self.key) else { return false };
        let left = lane.waiting.extract_if(.., |waiter| waiter.is_closed()).count();
        self.slots.free_places(left);
        let (held, waiters) = (lane.held, mem::take(&mut lane.waiting));
        let wanted = waiters.len();
        if held + wanted > 0 {
            lane.booked = lane.booked.max(held + wanted);
            lane.booked_until = Some(Instant::now() + *expiry);
        } else if lane.booked == 0 {
            state.lanes.remove(&self.key);
            return false;
        }
        state.sequence += 1;
        let (sequence, limit, expiry) = (state.sequence, state.limit, expiry.as_millis());
        let call = format!("{now} {instance:016x} {sequence} {held} {wanted} {limit} {expiry}");
        argument.extend_from_slice(call.as_bytes());
        *self.sent.lock() = Some(Sent { held, waiters });
        true
    }

    fn arrive(self: Arc<Self>, reply: Result<&[u8], StoreError>) {
        let (waiters, granted) = self.land(reply);
        if let Err(error) = &granted
            && error.cause() == Cause::BadRecord
            && self.slots.warnings.is_due()
        {
            tracing::warn!(bulkhead = &*self.slots.name, "{error}");
        }
        // Outside the lock, since a slot whose request has just left frees itself here.
        for (place, waiter) in waiters.into_iter().enumerate() {
            let slot =
                |granted| (place < granted).then(|| Slot::new(self.slots.clone(), &self.key));
            let _ = waiter.send(granted.clone().map(slot));
        }
    }
}
