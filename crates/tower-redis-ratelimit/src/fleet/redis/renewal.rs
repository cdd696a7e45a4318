//! Reports that no request waits for: renewals, and the last releases at shutdown.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until};
use tower_request_key::Key;

use super::{RedisSlots, State};
use crate::{Cause, StoreError};

/// Slots outlive two renewals in a row that fail.
const RENEWALS_PER_EXPIRY: u32 = 4;
/// Keys are renewed this many at a time, a millisecond apart, to leave room for requests.
const STEP: usize = 128;
/// How much longer than one deadline a shutdown waits for Redis, and how often it looks.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(2);
const SHUTDOWN_POLL: Duration = Duration::from_millis(5);

impl RedisSlots {
    /// Starts the task that renews slots, at first use and again if its runtime has gone.
    pub(super) fn keep_renewing(self: &Arc<Self>, state: &mut State) {
        if state.renewer.as_ref().is_none_or(JoinHandle::is_finished)
            && let Some(runtime) = self.store.runtime()
        {
            state.renewer = Some(runtime.spawn(self.renewals()));
        }
    }

    /// Renews every period, and at once when Redis may not know of slots that are held.
    fn renewals(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        let (slots, store) = (Arc::downgrade(self), self.store.clone());
        let (mut reconnections, mut health) = (store.reconnections(), store.health());
        let period = self.expiry / RENEWALS_PER_EXPIRY;
        async move {
            let mut due = Instant::now() + period;
            loop {
                tokio::select! {
                    () = sleep_until(due) => {}
                    Ok(()) = reconnections.changed() => {}
                    // A first connection is no reconnection, but calls may have been admitted without it.
                    changed = store.health_changed(health) => health = changed,
                }
                due = Instant::now() + period;
                let Some(slots) = slots.upgrade() else { return };
                for keys in slots.keys_to_renew().chunks(STEP) {
                    slots.report_all(keys);
                    sleep(Duration::from_millis(1)).await;
                }
            }
        }
    }

    /// Forgets the slots that Redis has let expire by now, and returns the keys that are left.
    fn keys_to_renew(&self) -> Vec<Key> {
        let (lanes, now) = (&mut self.state.lock().lanes, Instant::now());
        lanes.retain(|_, lane| {
            if !lane.submitted && lane.booked_until.is_some_and(|until| until <= now) {
                lane.booked = 0;
            }
            !lane.is_idle()
        });
        lanes.shrink_to(2 * lanes.len());
        lanes.keys().cloned().collect()
    }

    fn report_all(self: &Arc<Self>, keys: &[Key]) {
        let lanes = &mut self.state.lock().lanes;
        for key in keys {
            if let Some(lane) = lanes.get_mut(key) {
                self.report(key, lane);
            }
        }
    }

    /// Waits until Redis has confirmed the releases so far.
    pub(in crate::fleet) async fn flush(self: &Arc<Self>) -> Result<(), StoreError> {
        let deadline = Instant::now() + self.store.options().timeout + SHUTDOWN_WAIT;
        let mut owing = self.keys_to_renew();
        loop {
            {
                let lanes = &self.state.lock().lanes;
                owing.retain(|key| lanes.get(key).is_some_and(|lane| lane.owes_slots()));
            }
            if owing.is_empty() {
                return Ok(());
            }
            if Instant::now() >= deadline {
                let (keys, expiry) = (owing.len(), humantime::format_duration(self.expiry));
                let detail = format!(
                    "Redis did not confirm the freed slots of {keys} keys; they expire within {expiry}"
                );
                return Err(StoreError::unknown(Cause::Unavailable, detail));
            }
            self.report_all(&owing);
            sleep(SHUTDOWN_POLL).await;
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        if let Some(renewer) = &self.renewer {
            renewer.abort();
        }
    }
}
