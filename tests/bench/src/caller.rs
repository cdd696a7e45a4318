//! The loop that makes requests. It is compiled for each contender, so none pays for a box or a
//! virtual call.

use std::hint::black_box;
use std::iter::StepBy;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Callers that never wait would otherwise starve each other, and their limiter's background tasks.
const CALLS_PER_YIELD: u64 = 512;

/// One caller's handle to a contender.
pub trait Decide: Send + 'static {
    /// Makes a request with the key of this number, and says whether it was admitted.
    fn decide(&mut self, key: usize) -> impl Future<Output = bool> + Send;
}

/// The keys of one caller's requests.
pub enum Keys {
    /// Any of the first `count`, until told to stop.
    Random { rng: fastrand::Rng, count: usize, stop: Arc<AtomicBool> },
    /// Each of these once.
    Each(StepBy<Range<usize>>),
    /// The first key, this many times.
    Hot(usize),
}

impl Iterator for Keys {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        match self {
            Self::Random { rng, count, stop } => (!stop.load(Relaxed)).then(|| rng.usize(..*count)),
            Self::Each(keys) => keys.next(),
            Self::Hot(left) => left.checked_sub(1).map(|rest| *left = rest).and(Some(0)),
        }
    }
}

/// What callers saw.
#[derive(Default)]
pub struct Tally {
    pub calls: u64,
    pub admitted: u64,
    pub latencies: Vec<Duration>,
}

impl Tally {
    pub fn add(&mut self, other: Self) {
        self.calls += other.calls;
        self.admitted += other.admitted;
        self.latencies.extend(other.latencies);
    }
}

/// A caller that has not started yet.
pub type Caller = Pin<Box<dyn Future<Output = Tally> + Send>>;

/// A contender as one process of a fleet would hold it.
pub struct Instance {
    caller: Box<dyn Fn(Keys, u64) -> Caller>,
    audit: Box<dyn Fn()>,
}

impl Instance {
    /// Gives each caller a clone of `handle`.
    pub fn new(handle: impl Decide + Clone) -> Self {
        Self::from_fn(move || handle.clone())
    }

    pub fn from_fn<D: Decide>(handle: impl Fn() -> D + 'static) -> Self {
        Self {
            caller: Box::new(move |keys, time_every| Box::pin(call(handle(), keys, time_every))),
            audit: Box::new(|| ()),
        }
    }

    /// Adds a check that panics if the decisions so far were not made the intended way.
    pub fn with_audit(self, audit: impl Fn() + 'static) -> Self {
        Self { audit: Box::new(audit), ..self }
    }

    pub fn audit(&self) {
        (self.audit)();
    }

    pub fn caller(&self, keys: Keys) -> Caller {
        self.timed_caller(keys, u64::MAX)
    }

    /// Times only one call in `time_every`, because the clock costs as much as some calls do.
    pub fn timed_caller(&self, keys: Keys, time_every: u64) -> Caller {
        (self.caller)(keys, time_every)
    }
}

async fn call(mut handle: impl Decide, keys: Keys, time_every: u64) -> Tally {
    let (mut tally, mut next_timed) = (Tally::default(), time_every);
    for key in keys {
        tally.calls += 1;
        let start = (tally.calls == next_timed).then(Instant::now);
        tally.admitted += u64::from(handle.decide(black_box(key)).await);
        if let Some(start) = start {
            tally.latencies.push(start.elapsed());
            next_timed += time_every;
        }
        if tally.calls % CALLS_PER_YIELD == 0 {
            tokio::task::yield_now().await;
        }
    }
    tally
}

/// Runs each caller as a task, and adds up what they saw.
pub async fn run_as_tasks(callers: impl IntoIterator<Item = Caller>) -> Tally {
    let tasks: Vec<_> = callers.into_iter().map(tokio::spawn).collect();
    let mut tally = Tally::default();
    for task in tasks {
        tally.add(task.await.expect("a caller failed"));
    }
    tally
}
