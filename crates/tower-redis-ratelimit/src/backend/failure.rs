//! What happens to a request when the store gives no answer.

use std::fmt;
use std::str::FromStr;
use std::sync::atomic::{AtomicU32, Ordering};

use super::verdict::{Ask, Booking, Place, Ruling, Verdict};
use crate::clock::SECOND;
use crate::record::{Op, Record, Terms};
use crate::usage::Usage;
use crate::{Algorithm, Cause, ConfigError, Source};

/// What a limiter does when its store errs or misses the deadline.
///
/// Under every policy, a key that the store had already reported as spent stays refused until its
/// real retry time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FailurePolicy {
    /// The request passes, and a warning is logged.
    #[default]
    Allow,
    /// This instance enforces the quota on what it has seen. Told the number of
    /// [`instances`](crate::RateLimiterBuilder::instances), it admits only its share, and answers
    /// 503 past that.
    Local,
    /// The request gets a 503.
    Refuse,
}

impl fmt::Display for FailurePolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Allow => "allow",
            Self::Local => "local",
            Self::Refuse => "refuse",
        })
    }
}

impl FromStr for FailurePolicy {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let named = |policy: &Self| policy.to_string().eq_ignore_ascii_case(text.trim());
        [Self::Allow, Self::Local, Self::Refuse].into_iter().find(named).ok_or_else(|| {
            ConfigError::new(format!(
                "{text:?} is not a failure policy: write allow, local or refuse"
            ))
        })
    }
}

/// A limiter's policy, with the size of its fleet.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) policy: FailurePolicy,
    pub(crate) instances: AtomicU32,
}

/// One key's count under the `local` policy: what the store last reported, plus what this instance
/// has admitted by itself. It outlives an outage, or a flapping store would keep refilling it.
#[derive(Debug, Default)]
pub(super) struct LocalCount(Option<Box<Own>>);

#[derive(Debug)]
struct Own {
    record: Record,
    /// The generation and version of the report that the count began with.
    report: Option<(u64, u64)>,
    /// Whether it has been raised to a later report. It may then overstate: it cannot tell what was
    /// refunded in between, and it books what it adds too late.
    mixed: bool,
}

impl Failure {
    /// Decides on a request. `seen` is the record as the store last reported it.
    pub(super) fn decide(
        &self,
        seen: Option<&Record>,
        local: &mut LocalCount,
        terms: Terms<'_>,
        ask: Ask<'_>,
        cause: Cause,
    ) -> Verdict {
        let source = Source::Policy(cause);
        let exact = seen.is_none_or(|seen| seen.tells_usage(terms));
        let empty = Record::default();
        let known = seen.filter(|seen| seen.is_live(terms.now)).unwrap_or(&empty);
        let ready = known.known_ready_at(terms, ask.cost);
        let wait = ready.saturating_sub(terms.now.max(known.updated));
        if wait > ask.wait {
            let ruling = Ruling::refuse_until(ready, terms.now);
            return Verdict { ruling, source: Source::Cache, usage: known.usage(terms) };
        }
        let ruling = match self.policy {
            FailurePolicy::Refuse => Ruling::Shed(Some(SECOND)),
            // A full queue is our own overload, and a flood must not switch the limiter off.
            FailurePolicy::Allow if cause != Cause::QueueFull => {
                Ruling::Admit(Booking { wait, ..Booking::default() })
            }
            FailurePolicy::Allow | FailurePolicy::Local => {
                let cost = self.weigh(ask.cost, terms);
                let Own { record, mixed, .. } = local.catch_up(seen, terms);
                let mut verdict = Verdict::default();
                verdict.decide(record, terms, Ask { cost, ..ask }, Place::Local, source);
                if let Ruling::Refuse(retry) = verdict.ruling
                    && (self.instances.load(Ordering::Relaxed) > 1 || *mixed || !exact)
                {
                    verdict.ruling = Ruling::Shed(retry);
                }
                return verdict;
            }
        };
        Verdict::blind(ruling, source, terms.algorithm, terms.quotas)
    }

    /// Gives back part of a charge that `decide` made.
    pub(super) fn refund(
        &self,
        local: &mut LocalCount,
        terms: Terms<'_>,
        booking: Booking,
        usage: &[Usage],
        amount: u64,
    ) {
        let Some(own) = &mut local.0 else { return };
        for op in booking.refunds(terms.algorithm, usage, self.weigh(amount, terms)) {
            own.record.apply(terms, op);
        }
    }

    /// Adds to a charge that `decide` made, since the store will not hear of it for a while.
    pub(super) fn add_debt(
        &self,
        seen: Option<&Record>,
        local: &mut LocalCount,
        terms: Terms<'_>,
        amount: u64,
    ) {
        let amount = self.weigh(amount, terms);
        local.catch_up(seen, terms).record.apply(terms, Op::Force { amount });
    }

    /// Counts a request as if every instance had admitted one like it. A quota smaller than the
    /// fleet still admits one request.
    fn weigh(&self, cost: u64, terms: Terms<'_>) -> u64 {
        let weighed = cost.saturating_mul(self.instances.load(Ordering::Relaxed).into());
        let capacities =
            terms.quotas.iter().map(|quota| Algorithm::capacity(terms.algorithm, quota));
        capacities.fold(weighed, u64::min).max(cost)
    }
}

impl LocalCount {
    fn catch_up(&mut self, seen: Option<&Record>, terms: Terms<'_>) -> &mut Own {
        let outdated = |own: &mut Box<Own>| {
            let own = &own.record;
            !own.is_live(terms.now)
                || seen.is_some_and(|seen| {
                    seen.reset_at > own.reset_at || seen.blocked_until != own.blocked_until
                })
        };
        self.0.take_if(outdated);
        let report = seen.map(|seen| (seen.generation, seen.version));
        let own = self.0.get_or_insert_with(|| {
            Box::new(Own { record: seen.cloned().unwrap_or_default(), report, mixed: false })
        });
        own.mixed |= own.report != report;
        for usage in seen.iter().flat_map(|seen| seen.usage(terms)) {
            let terms = Terms { quotas: &[usage.quota], ..terms };
            own.record.apply(terms, Op::Raise { used: usage.used });
        }
        own
    }
}
