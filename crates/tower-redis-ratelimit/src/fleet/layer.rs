//! The fleet bulkhead as a tower layer.

use std::fmt;

use tower_admission::{Denial, Gate, Pass, Reason, Verdict};
use tower_request_key::{Extractor, Key, Resolved};

use super::acquire::{Answer, Step};
use super::{FleetBulkhead, FleetPermit};

tower_admission::layer! {
    /// Runs each call under a permit of a [`FleetBulkhead`], held until the response's body ends.
    ///
    /// One value works on an axum router, a tonic server and a tonic channel.
    ///
    /// ```
    /// use tower_redis_ratelimit::{FleetBulkhead, FleetBulkheadLayer, MemoryStore, key};
    ///
    /// let exports = FleetBulkhead::builder("exports").max_concurrent(2).build(MemoryStore::new())?;
    /// let two_for_each_customer = FleetBulkheadLayer::new(exports, key::bearer());
    /// # Ok::<(), tower_redis_ratelimit::ConfigError>(())
    /// ```
    pub struct FleetBulkheadLayer;
    /// The service that [`FleetBulkheadLayer`] makes.
    pub struct FleetBulkheadService;
    gate = FleetGate;
    pass = FleetPass;
}

impl<R: 'static> FleetBulkheadLayer<R> {
    /// Gives each request a slot of the key that `key` reads from it.
    pub fn new(bulkhead: FleetBulkhead, key: impl Into<Extractor<R>>) -> Self {
        Self::from_gate(FleetGate { bulkhead, key: key.into() })
    }
}

struct FleetGate<R> {
    bulkhead: FleetBulkhead,
    key: Extractor<R>,
}

/// What an admitted request holds until its response ends.
#[derive(Debug)]
pub struct FleetPass {
    _permit: FleetPermit,
}

impl Pass for FleetPass {
    fn covers_body(&self) -> bool {
        true
    }
}

impl<R> Gate<R> for FleetGate<R> {
    type Pass = FleetPass;

    fn admit(&self, request: &R) -> Verdict<FleetPass> {
        let bulkhead = &self.bulkhead;
        let key = match self.key.resolve(request) {
            Resolved::Key(key) => key,
            Resolved::Anonymous => {
                bulkhead.0.monitor.record_anonymous();
                Key::anonymous()
            }
            Resolved::Refuse => {
                return Verdict::Refuse(bulkhead.refuse(Reason::MissingKey, None).into());
            }
            Resolved::Pass => return Verdict::Skip,
        };
        match bulkhead.begin(&key) {
            Step::Answered(answer) => {
                pass(bulkhead, &key, answer).map_or_else(Verdict::Refuse, Verdict::Admit)
            }
            Step::Pending(pending) => {
                let bulkhead = bulkhead.clone();
                Verdict::Wait(Box::pin(
                    async move { pass(&bulkhead, &key, pending.answer().await) },
                ))
            }
        }
    }
}

fn pass(bulkhead: &FleetBulkhead, key: &Key, answer: Answer) -> Result<FleetPass, Denial> {
    Ok(FleetPass { _permit: bulkhead.conclude(key, answer)? })
}

impl<R> Clone for FleetGate<R> {
    fn clone(&self) -> Self {
        Self { bulkhead: self.bulkhead.clone(), key: self.key.clone() }
    }
}

impl<R> fmt::Debug for FleetGate<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (&self.bulkhead, &self.key).fmt(f)
    }
}
