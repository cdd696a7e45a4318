//! The layer among tower's own.

use std::{
    future::{Ready, pending, ready},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use http::Request;
use tokio::time::{Instant, sleep};
use tower::{BoxError, ServiceBuilder, ServiceExt, retry::Policy, timeout::error::Elapsed};
use tower_bulkhead::{BulkheadLayer, Key, Reason, Refusal, key};

use crate::support::{ms, sized, streaming};

#[tokio::test(start_paused = true)]
async fn an_outer_timeout_covers_the_wait() {
    let bulkhead = sized(1).max_queued(1).build().unwrap();
    let _held = bulkhead.try_acquire().unwrap();
    let service = (ServiceBuilder::new().timeout(ms(50)))
        .layer(BulkheadLayer::for_any_request(bulkhead.clone()))
        .service_fn(|()| pending::<Result<(), BoxError>>());
    let start = Instant::now();
    assert!(service.oneshot(()).await.unwrap_err().is::<Elapsed>());
    assert_eq!((start.elapsed(), bulkhead.snapshot().queued()), (ms(50), 0));
}

#[tokio::test(start_paused = true)]
async fn a_buffer_inside_is_readied_before_every_call() {
    let service = ServiceBuilder::new()
        .layer(BulkheadLayer::for_any_request(sized(4).max_queued(50).build().unwrap()))
        .buffer(1)
        .service_fn(|n: u32| async move {
            sleep(ms(1)).await;
            Ok::<_, BoxError>(n)
        });
    let calls: Vec<_> = (0..50).map(|n| tokio::spawn(service.clone().oneshot(n))).collect();
    for (n, call) in (0..).zip(calls) {
        assert_eq!(call.await.unwrap().unwrap(), n);
    }
}

#[derive(Clone)]
struct UnlessRefused;

impl Policy<&'static str, usize, BoxError> for UnlessRefused {
    type Future = Ready<()>;

    fn retry(
        &mut self,
        _: &mut &'static str,
        result: &mut Result<usize, BoxError>,
    ) -> Option<Ready<()>> {
        result.as_ref().is_err_and(|error| !error.is::<Refusal>()).then(|| ready(()))
    }

    fn clone_request(&mut self, request: &&'static str) -> Option<&'static str> {
        Some(request)
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_keeps_its_type_through_timeout_retry_and_buffer() {
    let bulkhead = sized(4).max_per_key(1).build().unwrap();
    let attempts = Arc::new(AtomicUsize::new(0));
    let service = (ServiceBuilder::new().buffer(4).timeout(ms(1_000)).retry(UnlessRefused))
        .layer(
            BulkheadLayer::for_any_request(bulkhead.clone())
                .key(key::from_fn(|tenant: &&str| Some(Key::new(tenant)))),
        )
        .service_fn(move |_: &'static str| {
            let attempt = attempts.fetch_add(1, SeqCst) + 1;
            ready(if attempt < 3 { Err(BoxError::from("flaky")) } else { Ok(attempt) })
        });
    assert_eq!(service.clone().oneshot("acme").await.unwrap(), 3);
    let _held = bulkhead.claim().key("acme").try_acquire().unwrap();
    let error = service.oneshot("acme").await.unwrap_err();
    assert_eq!(error.downcast_ref::<Refusal>().unwrap().reason(), Reason::CompartmentFull);
}

#[tokio::test]
async fn cors_outside_answers_preflights_and_marks_refusals() {
    let service = (ServiceBuilder::new().layer(tower_http::cors::CorsLayer::permissive()))
        .layer(BulkheadLayer::new(sized(0).build().unwrap()))
        .service(streaming().0);
    for (request, status) in [(Request::options("/"), 200), (Request::get("/"), 503)] {
        let request = request.header("origin", "https://example.com").body(()).unwrap();
        let response = service.clone().oneshot(request).await.unwrap();
        assert_eq!(response.status(), status);
        assert_eq!(response.headers()["access-control-allow-origin"], "*");
    }
}
