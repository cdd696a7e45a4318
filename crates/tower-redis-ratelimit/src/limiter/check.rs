//! Deciding on one request.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tower_admission::{Reason, Refusal};
use tower_request_key::Key;

use super::{Core, RateLimiter, Receipt};
use crate::Quotas;
use crate::backend::{Ask, Booking, Pending, Ruling, Verdict};
use crate::clock::micros;
use crate::quota::MAX_AMOUNT;
use crate::record::Op;

/// One request, and the verdict on it. It is filled in where it lies, since it is too large to
/// pass from step to step.
pub(crate) struct Check {
    pub(super) key: Key,
    pub(crate) cost: u64,
    pub(super) shadow: bool,
    pub(crate) verdict: Verdict,
}

/// What a request needs to wait for Redis, or for its turn.
pub(crate) struct Waiting {
    quotas: Quotas,
    pending: Option<Pending>,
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
            let later = {
                let mut check = Check::new(key, cost);
                let Some(waiting) = self.begin(&mut check, None, self.core.monitor.has_callback())
                else {
                    self.conclude(&check)?;
                    return Ok(self.receipt(check));
                };
                self.finish_later(check, waiting)
            };
            later.await
        }
    }

    /// Boxed, because copying a future with room for the wait costs as much as a decision does.
    #[inline(never)]
    fn finish_later(
        &self,
        mut check: Check,
        mut waiting: Waiting,
    ) -> Pin<Box<impl Future<Output = Result<Receipt, Refusal>>>> {
        Box::pin(async move {
            self.wait(&mut check, &mut waiting, &mut None).await;
            self.conclude(&check)?;
            Ok(self.receipt(check))
        })
    }

    /// Goes as far as it can without waiting. `quotas` replace the limiter's own, and `explain`
    /// has a refusal come with the usage.
    #[inline]
    pub(crate) fn begin(
        &self,
        check: &mut Check,
        quotas: Option<&Quotas>,
        explain: bool,
    ) -> Option<Waiting> {
        let (core, settings) = (&self.core, self.core.settings.load());
        let quotas = quotas.map_or_else(|| self.quotas_or(&settings), Quotas::as_slice);
        check.shadow = settings.shadow;
        if quotas.is_empty() {
            return None;
        }
        let ask = Ask { quotas, cost: check.cost, wait: core.max_wait, explain };
        let pending = core.backend.take(&check.key, ask, &mut check.verdict);
        (pending.is_some() || check.turn_in().is_some())
            .then(|| Waiting { quotas: Quotas::checked(quotas), pending })
    }

    /// Waits for the verdict. Limits that are asked in a row share one `deadline`.
    pub(crate) async fn wait(
        &self,
        check: &mut Check,
        waiting: &mut Waiting,
        deadline: &mut Option<Instant>,
    ) {
        let (core, quotas) = (&self.core, waiting.quotas.as_slice());
        let mut ask = Ask { quotas, cost: check.cost, wait: core.max_wait, explain: true };
        loop {
            if let Some(pending) = &mut waiting.pending {
                pending.finish(&core.backend, &check.key, &ask, deadline, &mut check.verdict).await;
            }
            let Some(wait) = check.turn_in() else { return };
            *deadline = None;
            // Boxed, so that the futures of requests that never wait stay small.
            if Box::pin(await_turn(core, &check.key, ask, wait)).await {
                return;
            }
            check.settle(core, 0);
            (ask.wait, check.verdict) = (ask.wait.saturating_sub(micros(wait)), Verdict::default());
            waiting.pending = core.backend.take(&check.key, ask, &mut check.verdict);
        }
    }

    /// Reports the verdict, and enforces it.
    #[inline]
    pub(crate) fn conclude(&self, check: &Check) -> Result<(), Refusal> {
        self.core.monitor.record(&check.key, check.cost, &check.verdict, check.shadow);
        let (reason, retry) = match check.verdict.ruling {
            Ruling::Refuse(retry) if !check.shadow => (Reason::OverQuota, retry),
            Ruling::Shed(retry) if !check.shadow => (Reason::StoreUnavailable, retry),
            _ => return Ok(()),
        };
        Err(Refusal::new(self.shared_name(), reason, retry.map(Duration::from_micros)))
    }

    #[inline]
    pub(crate) fn receipt(&self, check: Check) -> Receipt {
        Receipt { core: Arc::clone(&self.core), check }
    }
}

/// Sleeps until a request's turn, and says whether that still stands: a block cancels it.
async fn await_turn(core: &Core, key: &Key, ask: Ask<'_>, wait: Duration) -> bool {
    sleep(wait).await;
    let standing = core.backend.run(key, ask.quotas, Op::Peek).await;
    !standing.is_ok_and(|standing| standing.blocked_for().is_some())
}

impl Check {
    #[inline]
    pub(crate) fn new(key: Key, cost: u64) -> Self {
        // Past the largest limit, one cost is as impossible as another.
        Self { key, cost: cost.min(MAX_AMOUNT + 1), shadow: false, verdict: Verdict::default() }
    }

    #[inline]
    fn turn_in(&self) -> Option<Duration> {
        match self.verdict.ruling {
            Ruling::Admit(Booking { wait: wait @ 1.., .. }) if !self.shadow => {
                Some(Duration::from_micros(wait))
            }
            _ => None,
        }
    }
}
