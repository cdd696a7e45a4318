//! Keeps a store's health and numbers, and reports them.

#[cfg(feature = "metrics")]
mod export;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::ReentrantMutex;
use tokio::sync::watch;

use super::shared::Shared;
use super::snapshot::RedisStoreSnapshot;
use crate::store::{Cause, Health, StoreError};

/// How many different causes one outage may log.
const MAX_LOGGED: usize = 8;

/// Each round trip moves the average latency by this fraction of the difference.
const SMOOTHING: u64 = 8;

pub(super) struct Monitor {
    name: String,
    health: watch::Sender<Health>,
    any_breaker_open: AtomicBool,
    /// Orders reviews. It is re-entrant because a log subscriber may use the store.
    reviewing: ReentrantMutex<()>,
    /// The causes that the current outage has logged.
    logged: parking_lot::Mutex<Vec<String>>,
    reconnections: watch::Sender<u64>,
    ever_usable: AtomicBool,
    calls: AtomicU64,
    errors: AtomicU64,
    latency_nanos: AtomicU64,
    #[cfg(feature = "metrics")]
    export: std::sync::OnceLock<export::Export>,
}

impl Monitor {
    pub(super) fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            health: watch::Sender::new(Health::Unavailable),
            any_breaker_open: AtomicBool::new(false),
            reviewing: ReentrantMutex::new(()),
            logged: parking_lot::Mutex::default(),
            reconnections: watch::Sender::new(0),
            ever_usable: AtomicBool::new(false),
            calls: AtomicU64::new(0),
            errors: AtomicU64::new(0),
            latency_nanos: AtomicU64::new(0),
            #[cfg(feature = "metrics")]
            export: std::sync::OnceLock::new(),
        }
    }

    pub(super) fn health(&self) -> Health {
        *self.health.borrow()
    }

    pub(super) async fn health_changed(&self, known: Health) -> Health {
        let mut health = self.health.subscribe();
        health.wait_for(|health| *health != known).await.map_or(known, |health| *health)
    }

    #[inline]
    pub(super) fn any_breaker_open(&self) -> bool {
        self.any_breaker_open.load(Relaxed)
    }

    pub(super) fn reconnections(&self) -> watch::Receiver<u64> {
        self.reconnections.subscribe()
    }

    pub(super) fn ever_usable(&self) -> bool {
        self.ever_usable.load(Relaxed)
    }

    /// Notes that a node has become usable, `again` if it may have lost writes.
    pub(super) fn usable(&self, again: bool) {
        self.ever_usable.store(true, Relaxed);
        if again {
            self.reconnections.send_modify(|count| *count += 1);
        }
    }

    pub(super) fn count_replies(&self, calls: usize) {
        self.calls.fetch_add(calls as u64, Relaxed);
        #[cfg(feature = "metrics")]
        self.export().replies(calls as u64);
    }

    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    pub(super) fn count_errors(&self, cause: Cause, calls: usize) {
        self.calls.fetch_add(calls as u64, Relaxed);
        self.errors.fetch_add(calls as u64, Relaxed);
        #[cfg(feature = "metrics")]
        self.export().errors(cause, calls as u64);
    }

    pub(super) fn time_round_trip(&self, latency: Duration) {
        let nanos = u64::try_from(latency.as_nanos()).unwrap_or(u64::MAX).max(1);
        // Two nodes may race here, which only leaves one sample out of the average.
        let average = match self.latency_nanos.load(Relaxed) {
            0 => nanos,
            average => average - average / SMOOTHING + nanos / SMOOTHING,
        };
        self.latency_nanos.store(average, Relaxed);
        #[cfg(feature = "metrics")]
        self.export().round_trip(latency);
    }

    pub(super) fn snapshot(&self, queued: usize) -> RedisStoreSnapshot {
        let nanos = self.latency_nanos.load(Relaxed);
        RedisStoreSnapshot {
            health: self.health(),
            calls: self.calls.load(Relaxed),
            errors: self.errors.load(Relaxed),
            queued,
            latency: (nanos > 0).then(|| Duration::from_nanos(nanos)),
        }
    }

    /// Registered by the first call, since a store often connects before the recorder is installed.
    #[cfg(feature = "metrics")]
    fn export(&self) -> &export::Export {
        if let Some(export) = self.export.get() {
            return export;
        }
        let _reviewing = self.reviewing.lock();
        export::health(&self.name, self.health());
        self.export.get_or_init(|| export::Export::register(&self.name))
    }

    /// Notes that the tasks have ended, which is no outage and is not logged.
    pub(super) fn stopped(&self) {
        let _reviewing = self.reviewing.lock();
        self.any_breaker_open.store(false, Relaxed);
        self.logged.lock().clear();
        self.health.send_replace(Health::Unavailable);
    }

    fn publish(&self, health: Health) {
        #[cfg(feature = "metrics")]
        export::health(&self.name, health);
        self.health.send_if_modified(|known| std::mem::replace(known, health) != health);
    }

    fn report_healthy(&self) {
        if self.health() != Health::Healthy {
            self.logged.lock().clear();
            tracing::info!(store = %self.name, health = %Health::Healthy, "the store is healthy");
            self.publish(Health::Healthy);
        }
    }

    fn report_fault(&self, fault: &StoreError) {
        let health = match fault.cause() {
            Cause::Misconfigured => Health::Misconfigured,
            _ => Health::Unavailable,
        };
        let cause = fault.to_string();
        let mut logged = self.logged.lock();
        let is_news = logged.len() < MAX_LOGGED && !logged.contains(&cause);
        if is_news {
            logged.push(cause.clone());
        }
        drop(logged);
        if is_news || health != self.health() {
            let store = &self.name;
            if health == Health::Misconfigured {
                tracing::error!(%store, %health, %cause, "the store is misconfigured");
            } else {
                tracing::warn!(%store, %health, %cause, "the store is unavailable");
            }
            self.publish(health);
        }
    }
}

impl Shared {
    /// Works out the store's health anew, after a change to a node or to the routes.
    pub(super) fn review_health(&self) {
        let monitor = &self.monitor;
        let _reviewing = monitor.reviewing.lock();
        let routes = self.routes.load_full();
        let faults = routes.primaries().iter().filter_map(|node| node.fault());
        let worst = faults.max_by_key(|fault| fault.cause() == Cause::Misconfigured);
        monitor.any_breaker_open.store(worst.is_some(), Relaxed);
        match worst {
            Some(fault) => monitor.report_fault(&fault),
            None if routes.primaries().iter().all(|node| node.is_usable()) => {
                monitor.report_healthy();
            }
            // A node is connecting, and how that ends decides.
            None => {}
        }
    }
}
