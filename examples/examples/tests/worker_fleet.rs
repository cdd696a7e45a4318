//! Times are checked from below only, which a busy machine cannot upset.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant, SystemTime};

use axum::{extract::Path, http::StatusCode, middleware::map_request, routing::get};
use examples::{SlowInvoices, proto::invoices_server::InvoicesServer};
use futures_util::{FutureExt, future::join_all};
use harness::Redis;
use tonic::{Code, service::Routes};
use tower_redis_ratelimit::{Key, Reason, Refusal};

use crate::example::worker_fleet::Partner;
use crate::{serve, store};

const SPACING: Duration = Duration::from_millis(20);
const SECOND: Duration = Duration::from_secs(1);

/// Three instances, and the count of the calls that reached the third party.
async fn fleet(redis: &Redis) -> (Vec<Partner>, Arc<AtomicUsize>) {
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&calls);
    let busy =
        async |Path(wait): Path<String>| (StatusCode::TOO_MANY_REQUESTS, [("retry-after", wait)]);
    let third_party = Routes::new(InvoicesServer::new(SlowInvoices))
        .into_axum_router()
        .route("/rates", get("1.08"))
        .route("/busy/{wait}", get(busy))
        .layer(map_request(move |request: axum::extract::Request| {
            counter.fetch_add(1, Ordering::SeqCst);
            async { request }
        }));
    let address = serve(third_party).await;
    let instance = async |_| Partner::new(&store(redis.url()).await, address).unwrap();
    (join_all((0..3).map(instance)).await, calls)
}

/// Even calls go through reqwest, and odd ones through the layer on the tonic client.
async fn call(partner: Partner, number: u32) -> Instant {
    match number % 2 {
        0 => assert_eq!(partner.fetch("/rates").await.unwrap(), "1.08"),
        _ => assert_eq!(partner.invoice(7).await.unwrap().id, 7),
    }
    Instant::now()
}

/// Starts a call, and returns once Redis has given it a turn.
async fn queue_up(partner: &Partner, number: u32) -> tokio::task::JoinHandle<Instant> {
    let mut call = Box::pin(call(partner.clone(), number));
    assert!((&mut call).now_or_never().is_none());
    let call = tokio::spawn(call);
    // One instance's calls for a key reach Redis in order.
    partner.turns.peek(Key::global()).await.unwrap();
    call
}

#[tokio::test]
async fn the_fleet_shares_fifty_a_second_with_two_redis_calls_each_at_most() {
    let redis = Redis::start();
    let (fleet, calls) = fleet(&redis).await;
    join_all(fleet.iter().map(|partner| partner.turns.peek(Key::global()))).await;
    let (start, before) = (Instant::now(), redis.script_calls());

    let mut ends = join_all((0..120).map(|n| call(fleet[n as usize % 3].clone(), n))).await;
    ends.sort();
    for (end, place) in ends.into_iter().zip(0..) {
        assert!(end >= start + place * SPACING, "call {place} came early");
    }
    assert_eq!(calls.load(Ordering::SeqCst), 120);
    let script_calls = redis.script_calls() - before;
    assert!(script_calls <= 2 * 120, "{script_calls}");
}

#[tokio::test]
async fn callers_on_different_instances_are_served_in_the_order_they_came() {
    let redis = Redis::start();
    let (fleet, _) = fleet(&redis).await;
    let start = Instant::now();
    // The pause lets a queue build up.
    fleet[0].turns.block(Key::global(), SECOND).await.unwrap();
    let mut queue = Vec::new();
    for place in 0..30 {
        queue.push(queue_up(&fleet[place as usize % 3], place).await);
    }
    for (call, place) in queue.into_iter().zip(0..) {
        let own_turn = start + SECOND + place * SPACING;
        assert!(call.await.unwrap() >= own_turn, "caller {place} took an earlier caller's turn");
    }
}

#[tokio::test]
async fn retry_after_pauses_every_instance_and_then_they_go_on() {
    let redis = Redis::start();
    let (fleet, _) = fleet(&redis).await;
    let start = Instant::now();
    assert!(fleet[0].fetch("/busy/1").await.is_err());
    for end in join_all([call(fleet[1].clone(), 0), call(fleet[2].clone(), 1)]).await {
        assert!(end >= start + SECOND);
    }
}

#[tokio::test]
async fn a_pause_also_holds_back_callers_that_already_have_a_turn() {
    let redis = Redis::start();
    let (fleet, calls) = fleet(&redis).await;
    fleet[0].turns.block(Key::global(), 3 * SECOND).await.unwrap();
    let mut waiting = Box::pin(fleet[1].fetch("/rates"));
    assert!((&mut waiting).now_or_never().is_none());
    fleet[1].turns.peek(Key::global()).await.unwrap();

    fleet[2].turns.block(Key::global(), 600 * SECOND).await.unwrap();
    assert!(waiting.await.unwrap_err().is::<Refusal>());
    assert_eq!(calls.load(Ordering::SeqCst), 0);
}

#[tokio::test]
async fn a_turn_beyond_the_maximum_wait_is_refused() {
    let redis = Redis::start();
    let (fleet, calls) = fleet(&redis).await;
    let tomorrow = httpdate::fmt_http_date(SystemTime::now() + 86_400 * SECOND);
    assert!(fleet[0].fetch(&format!("/busy/{tomorrow}")).await.is_err());

    let refusal: Refusal = fleet[1].fetch("/rates").await.unwrap_err().downcast().unwrap();
    assert!((500 * SECOND..=600 * SECOND).contains(&refusal.retry_after().unwrap()));
    let status = fleet[2].invoice(7).await.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert_eq!(Refusal::from_status(&status).unwrap().reason(), Reason::OverQuota);
    assert_eq!(calls.load(Ordering::SeqCst), 1);
}
