//! From a request to a permit.

use std::{borrow::Borrow, fmt, sync::Arc, time::Duration};

use http::{HeaderMap, request::Parts};
use tokio::time::Instant;
use tower_admission::{Gate, Pass, Verdict};

use super::grpc_timeout;
use crate::{
    Bulkhead, Key, Permit, Reason, Refusal,
    key::{Extractor, Resolved},
    permit::Entry,
    stats::Event,
};

type Weigh<R> = Arc<dyn Fn(&R) -> usize + Send + Sync>;

pub(super) struct BulkheadGate<R> {
    bulkhead: Bulkhead,
    pub(super) key: Option<Extractor<R>>,
    pub(super) weigh: Option<Weigh<R>>,
    pub(super) covers_body: bool,
    /// Reads how long the caller says that it will wait.
    patience: fn(&R) -> Option<Duration>,
}

impl BulkheadGate<Parts> {
    pub(super) fn http(bulkhead: Bulkhead) -> Self {
        Self { patience: |request| grpc_timeout::read(&request.headers), ..Self::new(bulkhead) }
    }
}

impl<R> BulkheadGate<R> {
    pub(super) fn new(bulkhead: Bulkhead) -> Self {
        Self { bulkhead, key: None, weigh: None, covers_body: true, patience: |_| None }
    }

    /// `hold` turns the permit into what the pass keeps.
    #[inline]
    pub(super) fn admit_holding<H>(
        &self,
        request: &R,
        hold: impl FnOnce(Permit) -> H + Send + 'static,
    ) -> Verdict<BulkheadPass<H>>
    where
        H: 'static,
    {
        let key = match self.key.as_ref().map(|extractor| extractor.resolve(request)) {
            None => None,
            Some(Resolved::Key(key)) => Some(key),
            Some(Resolved::Anonymous) => {
                self.bulkhead.record(Event::Anonymous);
                Some(Key::anonymous())
            }
            Some(Resolved::Refuse) => {
                return Verdict::Refuse(self.bulkhead.refuse(Reason::MissingKey).into());
            }
            Some(Resolved::Pass) => return Verdict::Skip,
        };
        let weight = self.weigh.as_ref().map_or(1, |weigh| weigh(request));
        let covers_body = self.covers_body;
        let pass = move |permit: Permit, queued_at: Option<Instant>| BulkheadPass {
            deadline: permit.bulkhead.hold_deadline(),
            held: hold(permit),
            queued_at,
            covers_body,
        };
        match Entry::new(&self.bulkhead, key.as_ref(), weight, || (self.patience)(request)) {
            Entry::Admitted(permit) => Verdict::Admit(pass(permit, None)),
            Entry::Refused(refusal) => Verdict::Refuse(refusal.into()),
            Entry::Queued(place) => Verdict::Wait(Box::pin(async move {
                let since = place.since;
                Ok(pass(place.wait().await?, Some(since)))
            })),
        }
    }
}

impl<R> Gate<R> for BulkheadGate<R> {
    type Pass = BulkheadPass;

    #[inline]
    fn admit(&self, request: &R) -> Verdict<BulkheadPass> {
        self.admit_holding(request, |permit| permit)
    }
}

impl<R> AsMut<Self> for BulkheadGate<R> {
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}

impl<R> Clone for BulkheadGate<R> {
    fn clone(&self) -> Self {
        Self {
            bulkhead: self.bulkhead.clone(),
            key: self.key.clone(),
            weigh: self.weigh.clone(),
            ..*self
        }
    }
}

impl<R> fmt::Debug for BulkheadGate<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bulkhead.fmt(f)
    }
}

/// What a call holds while it is in the bulkhead.
#[derive(Debug)]
pub struct BulkheadPass<H = Permit> {
    pub(super) held: H,
    deadline: Option<Instant>,
    queued_at: Option<Instant>,
    covers_body: bool,
}

impl<H: Borrow<Permit> + Send + 'static> Pass for BulkheadPass<H> {
    #[inline]
    fn on_request_headers(&mut self, headers: &mut HeaderMap) {
        if let Some(queued_at) = self.queued_at {
            grpc_timeout::shorten(headers, queued_at.elapsed());
        }
    }

    #[inline]
    fn covers_body(&self) -> bool {
        self.covers_body
    }

    #[inline]
    fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    fn on_deadline(&mut self) -> Option<Refusal> {
        Some(self.held.borrow().bulkhead.refuse(Reason::HeldTooLong))
    }
}
