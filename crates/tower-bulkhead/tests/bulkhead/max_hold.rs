use std::future::pending;

use http::Request;
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt};
use tower_bulkhead::{BulkheadLayer, Reason, Refusal};

use crate::support::{HOUR, grpc_request, hung, ms, sized, streaming};

#[tokio::test(start_paused = true)]
async fn a_call_that_never_answers_is_ended() {
    let bulkhead = sized(1).max_hold(ms(500)).build().unwrap();
    let layer = BulkheadLayer::new(bulkhead.clone());
    let start = Instant::now();
    let response = layer.layer(hung()).oneshot(Request::new(())).await.unwrap();
    assert_eq!((response.status().as_u16(), start.elapsed()), (503, ms(500)));

    let never_ready = layer.layer(tower::limit::ConcurrencyLimit::new(hung(), 0));
    let response = never_ready.oneshot(grpc_request().body(()).unwrap()).await.unwrap();
    assert_eq!(response.headers()["refusal-reason"], "held_too_long");

    assert_eq!(bulkhead.run(pending::<()>()).await.unwrap_err().reason(), Reason::HeldTooLong);
    let snapshot = bulkhead.snapshot();
    assert_eq!(
        (snapshot.in_use(), snapshot.refused_for(Reason::HeldTooLong), start.elapsed()),
        (0, 3, ms(1_500))
    );
}

#[tokio::test(start_paused = true)]
async fn bodies_that_nobody_reads_are_dropped_and_their_permits_return_on_time() {
    let bulkhead = sized(2).max_hold(ms(500)).build().unwrap();
    let (inner, mut writers) = streaming();
    let service = BulkheadLayer::new(bulkhead.clone()).layer(inner);
    let http = service.clone().oneshot(Request::new(())).await.unwrap();
    let grpc = service.oneshot(grpc_request().body(()).unwrap()).await.unwrap();
    sleep(ms(499)).await;
    assert_eq!(bulkhead.snapshot().in_use(), 2);
    sleep(ms(2)).await;
    assert_eq!(bulkhead.snapshot().in_use(), 0);
    assert!(writers.recv().await.unwrap().send_data("late".into()).await.is_err());

    let error = http.into_body().collect().await.unwrap_err();
    assert_eq!(error.downcast_ref::<Refusal>().unwrap().reason(), Reason::HeldTooLong);
    assert_eq!(grpc.into_body().collect().await.unwrap().trailers().unwrap()["grpc-status"], "14");
}

#[tokio::test(start_paused = true)]
async fn the_hold_starts_after_the_queue_and_its_end_wakes_a_waiting_reader() {
    let bulkhead = sized(1).max_queued(1).max_hold(ms(500)).build().unwrap();
    let (inner, _writers) = streaming();
    let service = BulkheadLayer::new(bulkhead).layer(inner);
    let start = Instant::now();
    let _first = service.clone().oneshot(Request::new(())).await.unwrap();
    let second = service.oneshot(Request::new(())).await.unwrap();
    assert!(tokio::spawn(second.into_body().collect()).await.unwrap().is_err());
    assert_eq!(start.elapsed(), ms(1_000));
}

#[tokio::test(start_paused = true)]
async fn a_body_that_is_dropped_in_time_leaves_no_permit_and_no_task() {
    let bulkhead = sized(1).max_hold(HOUR).build().unwrap();
    let (inner, _writers) = streaming();
    drop(
        BulkheadLayer::new(bulkhead.clone()).layer(inner).oneshot(Request::new(())).await.unwrap(),
    );
    assert_eq!(bulkhead.snapshot().in_use(), 0);
    sleep(ms(1)).await;
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
}
