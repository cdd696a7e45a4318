//! What each client was told, and what the promises say about it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::sleep;
use tower_redis_ratelimit::{FailurePolicy, Outcome, Source};

use super::World;
use crate::support::{Fleet, HASTY, INSTANCES, Seen, Variant, WINDOW, Waited, ask, timed};

const LIMIT: u64 = 240;

/// Requests that went to one instance at once. A client's steps follow one another.
#[derive(Debug)]
struct Step {
    instance: usize,
    decisions: Vec<Seen>,
    waited: Waited,
}

impl Step {
    fn count(&self, matches: impl Fn(Seen) -> bool) -> u64 {
        self.decisions.iter().filter(|seen| matches(**seen)).count() as u64
    }
}

/// One key, from its first request until it has been refused for a while.
pub(super) struct Client {
    fleet: Fleet,
    key: String,
    steps: Vec<Step>,
    /// How many times Redis lost writes meanwhile.
    losses: u64,
}

/// Shows that a run has put the checks to work.
#[derive(Debug, Default)]
pub(super) struct Totals {
    clients: u64,
    clients_with_losses: u64,
    granted: u64,
    from_leases: u64,
    by_policy: u64,
    over_quota: u64,
    /// The most that any client was granted past its quota.
    most_extra: u64,
    longest: Waited,
}

impl Totals {
    pub(super) fn assert_eventful(&self) {
        let counts = [self.clients_with_losses, self.from_leases, self.by_policy, self.over_quota];
        assert!(counts.iter().all(|count| *count > 0) && self.granted > LIMIT, "{self:?}");
        assert!(self.clients > self.clients_with_losses, "{self:?}");
    }
}

/// Plays one client after another. The last begins after the faults are over.
pub(super) async fn record(fleet: Fleet, world: Arc<World>, mut rng: Rng) -> Vec<Client> {
    let (fleet, mut clients) = (fleet.limited_to(LIMIT, WINDOW), Vec::new());
    loop {
        let (is_last, losses_before) = (world.over.load(SeqCst), world.losses_ended.load(SeqCst));
        let (key, mut steps) = (format!("client{}", clients.len()), Vec::new());
        let mut patience = if is_last { INSTANCES } else { rng.usize(INSTANCES..40) };
        for instance in (0..INSTANCES).cycle() {
            let burst = (0..rng.usize(1..10)).map(|_| ask(&fleet.instances[instance], &key));
            let (decisions, waited) = timed(join_all(burst)).await;
            let step = Step { instance, decisions, waited };
            patience -= usize::from(step.count(|seen| seen.outcome == Outcome::OverQuota) > 0);
            steps.push(step);
            if patience == 0 || (!is_last && world.over.load(SeqCst)) {
                break;
            }
            sleep(Duration::from_millis(rng.u64(5..25))).await;
        }
        let losses = world.losses_begun.load(SeqCst) - losses_before;
        clients.push(Client { fleet: fleet.clone(), key, steps, losses });
        if is_last {
            return clients;
        }
    }
}

impl Client {
    pub(super) fn check(&self, totals: &mut Totals) {
        self.the_limit_holds();
        self.a_429_means_over_the_limit();
        self.a_spent_quota_stays_spent();
        for step in &self.steps {
            step.waited.assert_within_one(HASTY);
            totals.longest = totals.longest.max(step.waited);
        }
        totals.clients += 1;
        totals.clients_with_losses += u64::from(self.losses > 0);
        totals.granted += self.count(Seen::is_granted);
        totals.from_leases += self.count(|seen| seen.source == Source::Lease);
        totals.by_policy += self.count(Seen::is_by_policy);
        totals.over_quota += self.count(|seen| seen.outcome == Outcome::OverQuota);
        totals.most_extra =
            totals.most_extra.max(self.count(Seen::is_granted).saturating_sub(LIMIT));
    }

    fn count(&self, matches: impl Fn(Seen) -> bool + Copy) -> u64 {
        self.steps.iter().map(|step| step.count(matches)).sum()
    }

    #[track_caller]
    fn assert(&self, holds: bool, what: &str) {
        let Self { fleet, key, steps, losses } = self;
        assert!(holds, "{fleet} {what} for {key}, with {losses} losses: {steps:?}");
    }

    fn the_limit_holds(&self) {
        let granted = self.count(Seen::is_granted);
        if self.losses == 0 || self.fleet.variant.is_plain() {
            let bound = LIMIT + self.losses * self.most_unseen();
            self.assert(granted <= bound, &format!("granted {granted} of {bound}"));
        }
        for instance in 0..INSTANCES {
            let own = || self.steps.iter().filter(|step| step.instance == instance);
            let granted: u64 = own().map(|step| step.count(Seen::is_granted)).sum();
            self.assert(granted <= LIMIT, "forgot what one instance had granted");
            let failed_open: u64 = own()
                .map(|step| step.count(|seen| seen.is_by_policy() && seen.is_admitted()))
                .sum();
            let bound = match self.fleet.policy {
                FailurePolicy::Refuse => 0,
                FailurePolicy::Local => LIMIT / INSTANCES as u64,
                _ => u64::MAX,
            };
            self.assert(failed_open <= bound, "admitted too many by the policy");
        }
    }

    /// The most that was ever granted between two replies to one instance, which is what a repair
    /// by that instance would miss.
    fn most_unseen(&self) -> u64 {
        let (mut unseen, mut most) = ([0; INSTANCES], 0);
        for step in &self.steps {
            unseen = unseen.map(|unseen| unseen + step.count(Seen::is_granted));
            if step.count(|seen| seen.source != Source::Store) == 0 {
                unseen[step.instance] = 0;
            }
            most = unseen.into_iter().fold(most, u64::max);
        }
        most
    }

    fn a_429_means_over_the_limit(&self) {
        let Variant { leased, shards, .. } = self.fleet.variant;
        let mut charged = 0;
        for step in &self.steps {
            // A request without an answer may have been charged by each shard that it tried.
            charged +=
                step.count(Seen::is_granted) + step.count(Seen::is_by_policy) * shards as u64;
            if step.count(|seen| seen.outcome == Outcome::OverQuota) > 0 {
                let least = if leased { LIMIT / 2 } else { LIMIT };
                self.assert(charged >= least, &format!("gave a 429 after {charged}"));
            }
        }
    }

    fn a_spent_quota_stays_spent(&self) {
        // Returned leases, and the refunds of requests that got a 503, rightly make room.
        if self.fleet.variant.leased || self.fleet.policy == FailurePolicy::Refuse {
            return;
        }
        let mut has_refused = [false; INSTANCES];
        for step in &self.steps {
            let admits = step.count(Seen::is_admitted) > 0;
            self.assert(!(admits && has_refused[step.instance]), "admitted after a 429");
            has_refused[step.instance] |= step.count(|seen| seen.outcome == Outcome::OverQuota) > 0;
        }
    }
}
