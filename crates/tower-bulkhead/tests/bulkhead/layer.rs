use std::{convert::Infallible, future::ready};

use http::{HeaderMap, Request, Response, request::Parts};
use http_body::Body;
use http_body_util::BodyExt;
use tokio::time::{Instant, advance};
use tokio_test::task;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_bulkhead::{BulkheadLayer, Reason, Refusal, key};

use crate::support::{grpc_request, hung, ms, sized, streaming};

#[tokio::test]
async fn idle_clones_hold_no_permits() {
    let (inner, _writers) = streaming();
    let service = BulkheadLayer::new(sized(1).build().unwrap()).layer(inner);
    let mut idle = Vec::new();
    for _ in 0..20 {
        idle.push(service.clone().ready_oneshot().await.unwrap());
    }
    assert_eq!(service.oneshot(Request::new(())).await.unwrap().status(), 200);
}

#[tokio::test]
async fn an_open_body_keeps_its_permit_until_it_ends_fails_or_is_dropped() {
    let bulkhead = sized(1).build().unwrap();
    let (inner, mut writers) = streaming();
    let service = BulkheadLayer::new(bulkhead.clone()).layer(inner);
    for ending in ["end", "trailers", "error", "drop"] {
        let mut body = service.clone().oneshot(Request::new(())).await.unwrap().into_body();
        let mut writer = writers.recv().await.unwrap();
        writer.send_data("part".into()).await.unwrap();
        body.frame().await.unwrap().unwrap();
        assert_eq!(service.clone().oneshot(Request::new(())).await.unwrap().status(), 503);
        match ending {
            "end" => {
                drop(writer);
                assert!(body.frame().await.is_none());
            }
            "trailers" => {
                writer.send_trailers(HeaderMap::new()).await.unwrap();
                assert!(body.frame().await.unwrap().unwrap().is_trailers());
            }
            "error" => {
                writer.abort("broken".into());
                assert_eq!(body.frame().await.unwrap().unwrap_err().to_string(), "broken");
            }
            _ => drop(std::mem::take(&mut body)),
        }
        assert_eq!(bulkhead.snapshot().in_use(), 0, "{ending}");
    }
}

#[tokio::test]
async fn a_finished_call_frees_its_permit_without_being_dropped() {
    let bulkhead = sized(1).build().unwrap();
    let echo = service_fn(|request: Request<String>| {
        ready(Ok::<_, Infallible>(Response::new(request.into_body())))
    });
    let mut service = BulkheadLayer::new(bulkhead.clone()).layer(echo);

    let mut empty = service.call(Request::new(String::new()));
    let _response = (&mut empty).await.unwrap();
    assert_eq!(bulkhead.snapshot().in_use(), 0);

    let mut whole = service.call(Request::new("hello".to_owned()));
    let mut body = (&mut whole).await.unwrap().into_body();
    assert_eq!((body.size_hint().exact(), bulkhead.snapshot().in_use()), (Some(5), 1));
    body.frame().await.unwrap().unwrap();
    assert_eq!((body.is_end_stream(), bulkhead.snapshot().in_use()), (true, 0));
}

#[tokio::test]
async fn the_permit_can_be_released_at_the_head() {
    let bulkhead = sized(1).build().unwrap();
    let (inner, _writers) = streaming();
    let open = BulkheadLayer::new(bulkhead.clone())
        .release_at_head()
        .layer(inner)
        .oneshot(Request::new(()))
        .await
        .unwrap();
    assert_eq!((open.body().is_end_stream(), bulkhead.snapshot().in_use()), (false, 0));
}

#[tokio::test(start_paused = true)]
async fn cancelling_in_any_state_releases_exactly_once() {
    let bulkhead = sized(1).max_queued(1).build().unwrap();
    let layer = BulkheadLayer::new(bulkhead.clone());
    let mut unready = layer.layer(tower::limit::ConcurrencyLimit::new(hung(), 0));
    let mut running = layer.layer(hung());
    let assert_whole = |state: &str| {
        let _only = bulkhead.try_acquire().expect(state);
        assert!(bulkhead.try_acquire().is_err() && bulkhead.snapshot().queued() == 0, "{state}");
    };

    drop(running.call(Request::new(())));
    assert_whole("never polled");
    assert!(task::spawn(unready.call(Request::new(()))).poll().is_pending());
    assert_whole("waiting for the inner service");
    assert!(task::spawn(running.call(Request::new(()))).poll().is_pending());
    assert_whole("running");
    for handed_over in [false, true] {
        let mut held = bulkhead.try_acquire().ok();
        let mut queued = task::spawn(running.call(Request::new(())));
        assert!(queued.poll().is_pending());
        held.take_if(|_| handed_over);
        drop((queued, held));
        assert_whole("queued");
    }
}

#[tokio::test]
async fn a_panic_in_the_inner_service_releases_exactly_once() {
    let bulkhead = sized(1).build().unwrap();
    let inner = service_fn(|in_call: bool| {
        assert!(!in_call, "in call");
        async move { if in_call { Ok::<(), Infallible>(()) } else { panic!("in the future") } }
    });
    let service = BulkheadLayer::for_any_request(bulkhead.clone()).layer(inner);
    for in_call in [true, false] {
        assert!(tokio::spawn(service.clone().oneshot(in_call)).await.unwrap_err().is_panic());
        let _only = bulkhead.try_acquire().unwrap();
        assert!(bulkhead.try_acquire().is_err());
    }
}

#[tokio::test]
async fn fail_mode_gives_http_a_typed_error_and_still_covers_the_body() {
    let (inner, _writers) = streaming();
    let service = BulkheadLayer::new(sized(1).build().unwrap()).fail().layer(inner);
    let _open = service.clone().oneshot(Request::new(())).await.unwrap();
    let error = service.oneshot(Request::new(())).await.unwrap_err();
    assert_eq!(error.downcast_ref::<Refusal>().unwrap().reason(), Reason::Full);
}

#[tokio::test]
async fn keys_and_weights_are_read_from_the_request() {
    let bulkhead = sized(4).max_per_key(2).build().unwrap();
    let (inner, _writers) = streaming();
    let service = BulkheadLayer::new(bulkhead)
        .key(key::header("x-tenant").unwrap())
        .weight(|request| if request.uri == "/export" { 2 } else { 1 })
        .layer(inner);
    let mut open = Vec::new();
    for (tenant, path, status) in
        [("a", "/export", 200), ("a", "/", 429), ("b", "/", 200), ("c", "/export", 503)]
    {
        let request = Request::get(path).header("x-tenant", tenant).body(()).unwrap();
        open.push(service.clone().oneshot(request).await.unwrap());
        assert_eq!(open.last().unwrap().status(), status, "{tenant} {path}");
    }
}

#[tokio::test]
async fn requests_without_a_key_follow_the_extractors_rule() {
    let missing = || key::from_fn(|_: &Parts| None);
    for (extractor, reasons, anonymous) in [
        (missing(), [None, Some(Reason::CompartmentFull)], 2),
        (missing().refuse_if_missing(), [Some(Reason::MissingKey); 2], 0),
        (missing().pass_if_missing(), [None; 2], 0),
    ] {
        let bulkhead = sized(4).max_per_key(1).build().unwrap();
        let (inner, _writers) = streaming();
        let mut service = BulkheadLayer::new(bulkhead.clone()).key(extractor).layer(inner);
        let open = [
            service.call(Request::new(())).await.unwrap(),
            service.call(Request::new(())).await.unwrap(),
        ];
        assert_eq!(open.map(|response| response.extensions().get().map(Refusal::reason)), reasons);
        assert_eq!(bulkhead.snapshot().anonymous(), anonymous);
    }
}

#[tokio::test(start_paused = true)]
async fn a_grpc_call_is_never_queued_past_its_timeout() {
    let mut service =
        BulkheadLayer::new(sized(0).max_queued(1).max_wait(ms(5_000)).build().unwrap())
            .layer(hung());
    let valid = [
        ("0n", 0),
        ("30000u", 30),
        ("250m", 250),
        ("2S", 2_000),
        ("1M", 5_000),
        ("99999999H", 5_000),
    ];
    let malformed = ["", "m", "5", "5s", "-5m", "000000001m", "5é"].map(|timeout| (timeout, 5_000));
    for (timeout, waits) in valid.into_iter().chain(malformed) {
        let start = Instant::now();
        let response = service
            .call(grpc_request().header("grpc-timeout", timeout.as_bytes()).body(()).unwrap())
            .await
            .unwrap();
        assert_eq!(response.headers()["grpc-status"], "14");
        assert_eq!(start.elapsed(), ms(waits), "{timeout:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn time_in_the_queue_is_taken_off_the_grpc_timeout() {
    let bulkhead = sized(1).max_queued(1).build().unwrap();
    let echo = service_fn(|request: Request<()>| {
        ready(
            Response::builder()
                .header("left", &request.headers()["grpc-timeout"])
                .body(String::new()),
        )
    });
    let held = bulkhead.try_acquire().unwrap();
    let call = BulkheadLayer::new(bulkhead)
        .layer(echo)
        .call(grpc_request().header("grpc-timeout", "1S").body(()).unwrap());
    advance(ms(400)).await;
    drop(held);
    assert_eq!(call.await.unwrap().headers()["left"], "600000u");
}
