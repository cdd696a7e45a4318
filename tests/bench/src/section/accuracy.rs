//! What ten instances admit together when they are offered five times the limit.

use std::time::Duration;

use anyhow::Result;
use harness::Redis;
use tokio::runtime::Runtime;
use tokio::time::{Instant, sleep_until};

use super::chart::{self, Point};
use crate::caller::{Instance, Keys};
use crate::contender::Contender::{self, Exact, Governor, Leased, TowerGovernor};
use crate::contender::{DEFAULT, Headers, Limit, Setup};
use crate::options::Options;
use crate::race::Race;
use crate::report;
use crate::trial::{Callers::Tasks, MANY_CALLERS, Workload};

const INSTANCES: usize = 10;
const OVERLOAD: u32 = 5;

const AT_ONCE: Traffic = Traffic {
    limit: Limit { requests: 1_000, window: Duration::from_secs(100) },
    windows: 1,
    lasts: Duration::ZERO,
};

/// It ends a little early, so that no request is decided in a fourth window.
const STEADY: Traffic = Traffic {
    limit: Limit { requests: 1_000, window: Duration::from_secs(1) },
    windows: 3,
    lasts: Duration::from_millis(2_900),
};

pub fn run(options: &Options) -> Result<()> {
    let ours = [Exact(DEFAULT), Leased(DEFAULT)];
    let local = [Governor, TowerGovernor(Headers::None)];
    let contenders = options.select([&ours[..], &Contender::REDIS_PEERS, &local].concat());

    let title = "Speed for the chart: one key, 256 callers";
    let race = Race::run(options, title, Workload::new(1, Tasks(MANY_CALLERS)), contenders.clone());

    let (mut rows, mut points) = (Vec::new(), Vec::new());
    for contender in contenders {
        let (at_once, steady) = (AT_ONCE.offer_to(contender), STEADY.offer_to(contender));
        rows.push([contender.to_string(), format!("{at_once:.3}"), format!("{steady:.3}")]);
        points.push(Point {
            name: contender.to_string(),
            is_ours: ours.contains(&contender),
            admitted: at_once.max(steady),
            rate: race.rate(contender).expect("it ran"),
        });
    }
    let title = "Admitted ÷ limit: ten instances, offered five times the limit";
    report::table(title, &["", "All at once", "Steady, over three windows"], rows);
    options.chart().map_or(Ok(()), |path| chart::draw(path, points))
}

pub(super) fn is_exact(contender: Contender) -> bool {
    AT_ONCE.offer_to(contender) <= 1.0
}

/// Evenly spaced requests on one key, sent to the instances in turn whether or not they keep up.
struct Traffic {
    limit: Limit,
    windows: u32,
    lasts: Duration,
}

impl Traffic {
    /// What a new fleet admits, as a multiple of what the limit allows.
    fn offer_to(&self, contender: Contender) -> f64 {
        let redis = contender.needs_redis().then(Redis::start);
        let setup = Setup::new(redis.as_ref(), 1, self.limit);
        let allowed = self.limit.requests * self.windows;
        let (admitted, elapsed) = Runtime::new().expect("start a runtime").block_on(async {
            let mut fleet = Vec::new();
            for _ in 0..INSTANCES {
                fleet.push(contender.start(&setup).await);
            }
            let start = Instant::now();
            (self.send(&fleet, allowed * OVERLOAD).await, start.elapsed())
        });
        if elapsed > self.limit.window * self.windows {
            println!(
                "\nWarning: {contender} fell behind into another window; its figure is too high."
            );
        }
        admitted as f64 / f64::from(allowed)
    }

    async fn send(&self, fleet: &[Instance], requests: u32) -> u64 {
        let (start, mut tasks) = (Instant::now(), Vec::new());
        for (number, instance) in (0..requests).zip(fleet.iter().cycle()) {
            let due = start + self.lasts * number / requests;
            if due > Instant::now() {
                sleep_until(due).await;
            }
            tasks.push(tokio::spawn(instance.caller(Keys::Hot(1))));
        }
        let mut admitted = 0;
        for task in tasks {
            admitted += task.await.expect("a caller failed").admitted;
        }
        fleet.iter().for_each(Instance::audit);
        admitted
    }
}
