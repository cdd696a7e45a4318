//! Both layers around a service that is not HTTP, among tower's own, in paused time.

use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};
use tower::util::{BoxCloneService, BoxService};
use tower::{BoxError, ServiceBuilder, ServiceExt, retry::Policy, timeout::error::Elapsed};
use tower_bulkhead::{Bulkhead, BulkheadLayer};
use tower_redis_ratelimit::{
    Key, MemoryStore, Quota, RateLimitLayer, RateLimiter, Reason, Refusal, key,
};

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone)]
struct Job {
    pages: u64,
    takes: Duration,
}

const QUICK: Job = Job { pages: 1, takes: Duration::ZERO };

/// Tries again when a refusal says that it may help.
#[derive(Clone)]
struct WhenTold;

impl Policy<Job, u64, BoxError> for WhenTold {
    type Future = Sleep;

    fn retry(&mut self, _: &mut Job, result: &mut Result<u64, BoxError>) -> Option<Sleep> {
        result.as_ref().err()?.downcast_ref::<Refusal>()?.retry_after().map(sleep)
    }

    fn clone_request(&mut self, job: &Job) -> Option<Job> {
        Some(job.clone())
    }
}

fn printer(quota: Quota) -> (BoxCloneService<Job, u64, BoxError>, Bulkhead) {
    let limiter = RateLimiter::builder("pages").quota(quota).build(MemoryStore::new()).unwrap();
    let bulkhead = Bulkhead::builder("printer").max_concurrent(1).build().unwrap();
    let not_clone = BoxService::new(tower::service_fn(async |job: Job| {
        sleep(job.takes).await;
        if job.pages == 0 { Err(BoxError::from("nothing to print")) } else { Ok(job.pages) }
    }));
    let limit = RateLimitLayer::new(limiter, key::from_fn(|_: &Job| Some(Key::global())));
    let stack = ServiceBuilder::new()
        .timeout(TIMEOUT)
        .retry(WhenTold)
        .layer(limit.cost(|job| job.pages).fail())
        .layer(BulkheadLayer::for_any_request(bulkhead.clone()))
        .buffer(4)
        .service(not_clone);
    (BoxCloneService::new(stack), bulkhead)
}

#[tokio::test(start_paused = true)]
async fn a_retry_at_the_refusals_time_passes() {
    let (printer, _) = printer(Quota::per_second(2));
    let start = Instant::now();
    for seconds in [0, 0, 1, 1, 2] {
        assert_eq!(printer.clone().oneshot(QUICK).await.unwrap(), 1);
        assert_eq!(start.elapsed().as_secs(), seconds);
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_bulkhead_is_retried_until_it_has_room() {
    let (printer, bulkhead) = printer(Quota::per_second(100));
    let slow = printer.clone().oneshot(Job { pages: 2, takes: Duration::from_millis(1500) });
    let (slow, quick) = tokio::join!(biased; slow, printer.oneshot(QUICK));
    assert_eq!((slow.unwrap(), quick.unwrap()), (2, 1));
    assert_eq!(bulkhead.snapshot().refused_for(Reason::Full), 2);
}

#[tokio::test(start_paused = true)]
async fn the_timeout_covers_the_work_and_the_retries_and_frees_the_permit() {
    let (printer, bulkhead) = printer(Quota::per_hour(1));
    for job in [Job { pages: 1, takes: 2 * TIMEOUT }, QUICK] {
        assert!(printer.clone().oneshot(job).await.unwrap_err().is::<Elapsed>());
        assert_eq!((bulkhead.snapshot().admitted(), bulkhead.snapshot().in_use()), (1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_and_the_services_own_error_arrive_as_they_are() {
    let (printer, _) = printer(Quota::per_second(10));
    let error = printer.clone().oneshot(Job { pages: 11, ..QUICK }).await.unwrap_err();
    let refusal = error.downcast_ref::<Refusal>().unwrap();
    assert_eq!((refusal.name(), refusal.reason()), ("pages", Reason::OverQuota));

    let error = printer.oneshot(Job { pages: 0, ..QUICK }).await.unwrap_err();
    assert_eq!(error.to_string(), "nothing to print");
}
