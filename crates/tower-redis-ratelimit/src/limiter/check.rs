//! Deciding on one request.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tower_admission::{Reason, Refusal};
use tower_request_key::Key;

use super::{Core, RateLimiter, Receipt};
use crate::backend::{Ask, Booking, Ruling, Step, Verdict};
use crate::clock::micros;
use crate::quota::MAX_AMOUNT;
use crate::record::Op;
use crate::usage::Usages;
use crate::{Quotas, Source};

/// A decision, or a request that must wait for one.
pub(crate) enum Checking {
    Done(Result<Receipt, Refused>),
    Waiting(Waiting),
}

pub(crate) struct Refused {
    pub(crate) refusal: Refusal,
    pub(crate) verdict: Verdict,
}

/// A request that waits for Redis, or for its turn.
pub(crate) struct Waiting {
    request: Request,
    quotas: Quotas,
    step: Step,
}

struct Request {
    key: Key,
    cost: u64,
    shadow: bool,
}

impl RateLimiter {
    /// Charges one request to `key`, or refuses it. A refused request costs nothing.
    ///
    /// # Cancellation
    ///
    /// A check that is dropped before its call leaves for Redis costs nothing. After that it may
    /// stay charged.
    #[inline]
    pub fn check(
        &self,
        key: impl Into<Key>,
    ) -> impl Future<Output = Result<Receipt, Refusal>> + Send {
        self.check_cost(key, 1)
    }

    /// Charges `cost` to `key`, or refuses it. A cost that can never fit gets no retry time.
    #[inline]
    pub fn check_cost(
        &self,
        key: impl Into<Key>,
        cost: u64,
    ) -> impl Future<Output = Result<Receipt, Refusal>> + Send {
        let key = key.into();
        async move {
            let decided = match self.begin(key, cost, None) {
                Checking::Done(decided) => decided,
                Checking::Waiting(waiting) => waiting.finish(self, &mut None).await,
            };
            decided.map_err(|refused| refused.refusal)
        }
    }

    /// Goes as far as it can without waiting. `quotas` replace the limiter's own.
    #[inline]
    pub(crate) fn begin(&self, key: Key, cost: u64, quotas: Option<&Quotas>) -> Checking {
        let (core, settings) = (&self.core, self.core.settings.load());
        let quotas = quotas.map_or_else(|| self.quotas_or(&settings), Quotas::as_slice);
        // Past the largest limit, one cost is as impossible as another.
        let request = Request { key, cost: cost.min(MAX_AMOUNT + 1), shadow: settings.shadow };
        let step = if quotas.is_empty() {
            let ruling = Ruling::Admit(Booking::default());
            Step::Decided(Verdict { ruling, source: Source::Unlimited, usage: Usages::new() })
        } else {
            core.backend.take(&request.key, Ask { quotas, cost: request.cost, wait: core.max_wait })
        };
        match step {
            Step::Decided(verdict) if request.turn_in(&verdict).is_none() => {
                Checking::Done(request.conclude(core, verdict))
            }
            step => Checking::Waiting(Waiting { request, quotas: Quotas::checked(quotas), step }),
        }
    }
}

impl Waiting {
    /// Waits for the decision. Limits that are asked in a row share one `deadline`.
    pub(crate) async fn finish(
        self,
        limiter: &RateLimiter,
        deadline: &mut Option<Instant>,
    ) -> Result<Receipt, Refused> {
        let (core, Self { request, quotas, mut step }) = (&limiter.core, self);
        let mut ask = Ask { quotas: quotas.as_slice(), cost: request.cost, wait: core.max_wait };
        loop {
            let verdict = match step {
                Step::Decided(verdict) => verdict,
                Step::Pending(pending) => {
                    pending.verdict(&core.backend, &request.key, ask, deadline).await
                }
            };
            let Some(wait) = request.turn_in(&verdict) else {
                return request.conclude(core, verdict);
            };
            *deadline = None;
            // Boxed, so that the futures of requests that never wait stay small.
            if Box::pin(await_turn(core, &request.key, ask, wait)).await {
                return request.conclude(core, verdict);
            }
            ask.wait = ask.wait.saturating_sub(micros(wait));
            step = core.backend.take(&request.key, ask);
        }
    }
}

/// Sleeps until a request's turn, and says whether that still stands: a block cancels it.
async fn await_turn(core: &Core, key: &Key, ask: Ask<'_>, wait: Duration) -> bool {
    sleep(wait).await;
    let standing = core.backend.run(key, ask.quotas, Op::Peek).await;
    !standing.is_ok_and(|standing| standing.blocked_for().is_some())
}

impl Request {
    #[inline]
    fn turn_in(&self, verdict: &Verdict) -> Option<Duration> {
        match verdict.ruling {
            Ruling::Admit(Booking { wait: wait @ 1.., .. }) if !self.shadow => {
                Some(Duration::from_micros(wait))
            }
            _ => None,
        }
    }

    #[inline]
    fn conclude(self, core: &Arc<Core>, verdict: Verdict) -> Result<Receipt, Refused> {
        let Self { key, cost, shadow } = self;
        core.monitor.record(&key, cost, &verdict, shadow);
        let (reason, retry) = match verdict.ruling {
            Ruling::Refuse(retry) if !shadow => (Reason::OverQuota, retry),
            Ruling::Shed(retry) if !shadow => (Reason::StoreUnavailable, retry),
            _ => return Ok(Receipt { core: Arc::clone(core), key, cost, shadow, verdict }),
        };
        let refusal =
            Refusal::new(Arc::clone(&core.name), reason, retry.map(Duration::from_micros));
        Err(Refused { refusal, verdict })
    }
}
