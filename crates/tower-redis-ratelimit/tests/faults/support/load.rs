//! Steady traffic, on every instance, from a client that stays within its quota.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use harness::eventually;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tower_redis_ratelimit::{FailurePolicy, Outcome};

use super::{Fleet, INSTANCES, Seen, WINDOW, Waited, ask, timed};

/// Enough at once to merge, and often enough to take leases.
const BURST: usize = 4;
const PAUSE: Duration = Duration::from_millis(20);

pub(crate) struct Load {
    stop: Arc<AtomicBool>,
    clients: Vec<(Arc<AtomicUsize>, JoinHandle<History>)>,
}

/// What one fleet decided.
pub(crate) struct History {
    pub(crate) fleet: Fleet,
    pub(crate) decisions: Vec<Seen>,
    pub(crate) longest: Waited,
}

impl Load {
    pub(crate) const KEY: &str = "steady";

    pub(crate) async fn start(fleets: &[Fleet]) -> Self {
        let stop = Arc::<AtomicBool>::default();
        let client = |fleet: &Fleet| {
            let (fleet, bursts) = (fleet.limited_to(1_000_000, WINDOW), Arc::default());
            (Arc::clone(&bursts), tokio::spawn(run(fleet, bursts, Arc::clone(&stop))))
        };
        let load = Self { clients: fleets.iter().map(client).collect(), stop };
        load.go_round().await;
        load
    }

    /// Waits until every instance of every fleet has had new requests, and has decided on them.
    pub(crate) async fn go_round(&self) {
        let done = |(bursts, _): &(Arc<AtomicUsize>, _)| bursts.load(Ordering::Relaxed);
        let before: Vec<_> = self.clients.iter().map(done).collect();
        eventually("the traffic goes round", async || {
            self.clients
                .iter()
                .zip(&before)
                .all(|(client, before)| done(client) > before + INSTANCES)
        })
        .await;
    }

    /// Ends the traffic, and asserts that it met no 429, and a 503 only under `refuse`.
    pub(crate) async fn finish(self) -> Vec<History> {
        self.go_round().await;
        self.stop.store(true, Ordering::Relaxed);
        let mut all = Vec::new();
        for (_, client) in self.clients {
            let history = client.await.unwrap();
            for seen in &history.decisions {
                let shed = history.fleet.policy == FailurePolicy::Refuse && seen.is_by_policy();
                let right = if shed { Outcome::StoreUnavailable } else { Outcome::Admitted };
                assert_eq!(seen.outcome, right, "{} by {}", history.fleet, seen.source);
            }
            all.push(history);
        }
        all
    }

    /// Also asserts that Redis granted every request, and charged each exactly once.
    pub(crate) async fn finish_undisturbed(self) {
        for History { fleet, decisions, .. } in self.finish().await {
            assert_eq!(decisions.iter().find(|seen| !seen.is_granted()), None, "{fleet}");
            fleet.flush().await;
            assert_eq!(fleet.used(Self::KEY).await, decisions.len() as u64, "{fleet}");
        }
    }
}

async fn run(fleet: Fleet, bursts: Arc<AtomicUsize>, stop: Arc<AtomicBool>) -> History {
    let (mut decisions, mut longest) = (Vec::new(), Waited::default());
    while !stop.load(Ordering::Relaxed) {
        let instance = &fleet.instances[bursts.load(Ordering::Relaxed) % fleet.instances.len()];
        let (seen, waited) = timed(join_all([(); BURST].map(|()| ask(instance, Load::KEY)))).await;
        decisions.extend(seen);
        longest = longest.max(waited);
        bursts.fetch_add(1, Ordering::Relaxed);
        sleep(PAUSE).await;
    }
    History { fleet, decisions, longest }
}
