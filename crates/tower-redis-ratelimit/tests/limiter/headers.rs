//! What responses say.

use std::convert::Infallible;
use std::time::SystemTime;

use http::{HeaderMap, Request, Response, StatusCode};
use tower::{Layer, ServiceExt, service_fn};
use tower_redis_ratelimit::Algorithm::SlidingWindow;
use tower_redis_ratelimit::{Dialect, Key, RateLimitLayer, Receipts, key};

use crate::layer::{get, named};
use crate::world::{World, everywhere, ms, secs};

/// The headers that don't depend on the wall clock.
fn values(headers: &HeaderMap) -> [&str; 5] {
    ["ratelimit-policy", "ratelimit", "x-ratelimit-limit", "x-ratelimit-remaining", "retry-after"]
        .map(|name| {
            assert!(headers.get_all(name).iter().count() <= 1);
            headers.get(name).map_or("", |value| value.to_str().unwrap())
        })
}

fn epoch_seconds() -> u64 {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs()
}

#[tokio::test(start_paused = true)]
async fn admitted_and_refused_responses_carry_both_dialects() {
    everywhere(&[SlidingWindow], async |world| {
        let layer = RateLimitLayer::new(world.limiter("1/min"), key::global());
        let (before, response) = (epoch_seconds(), get(&layer, "/").await);
        assert_eq!(
            values(response.headers()),
            [r#""api";q=1;w=60"#, r#""api";r=0;t=60"#, "1", "0", ""]
        );
        let reset: u64 = response.headers()["x-ratelimit-reset"].to_str().unwrap().parse().unwrap();
        assert!((before + 60..=epoch_seconds() + 61).contains(&reset));

        world.pass(ms(59_600)).await;
        let response = get(&layer, "/").await;
        assert_eq!(response.status(), StatusCode::TOO_MANY_REQUESTS);
        assert_eq!(
            values(response.headers()),
            [r#""api";q=1;w=60"#, r#""api";r=0;t=1"#, "1", "0", "1"]
        );
        world.pass(secs(1)).await;
        assert_eq!(get(&layer, "/").await.status(), StatusCode::OK);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn several_quotas_are_named_and_a_refusal_names_the_violated_one() {
    everywhere(&[SlidingWindow], async |world| {
        let layer = RateLimitLayer::new(world.limiter("1/500ms, 100/h"), key::global());
        let policy = r#""api-500ms";q=1, "api-3600s";q=100;w=3600"#;
        let standing = r#""api-500ms";r=0;t=1, "api-3600s";r=99;t=3600"#;
        assert_eq!(values(get(&layer, "/").await.headers()), [policy, standing, "1", "0", ""]);
        let refused = get(&layer, "/").await;
        assert_eq!(values(refused.headers()), [policy, r#""api-500ms";r=0;t=1"#, "1", "0", "1"]);
        assert!(
            refused.body().contains(r#""violated-policies":["api-500ms"]"#),
            "{}",
            refused.body()
        );
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn stacked_layers_append_and_the_tightest_fills_the_rest() {
    everywhere(&[SlidingWindow], async |world| {
        let outer = RateLimitLayer::new(named(world, "outer", "3/h"), key::global());
        let inner = RateLimitLayer::new(named(world, "inner", "1/min"), key::global());
        let service = outer.layer(inner.layer(service_fn(|request: Request<()>| async move {
            let receipts = request.extensions().get::<Receipts>().unwrap();
            assert!(receipts.remaining("outer").is_some() && receipts.remaining("inner").is_some());
            Ok::<_, Infallible>(Response::new(String::new()))
        })));
        let call = async || {
            service.clone().oneshot(Request::new(())).await.unwrap().into_parts().0.headers
        };
        let policy = r#""inner";q=1;w=60, "outer";q=3;w=3600"#;
        assert_eq!(
            values(&call().await),
            [policy, r#""inner";r=0;t=60, "outer";r=2;t=3600"#, "1", "0", ""]
        );
        assert_eq!(values(&call().await), [policy, r#""inner";r=0;t=60"#, "1", "0", "60"]);
        // The outer limit counted what the inner one refused.
        world.pass(secs(60)).await;
        assert_eq!(
            values(&call().await),
            [policy, r#""inner";r=0;t=60, "outer";r=0;t=3540"#, "3", "0", ""]
        );
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_blocked_key_is_told_that_nothing_remains() {
    everywhere(&[SlidingWindow], async |world| {
        let limiter = world.limiter("9/min");
        limiter.block(Key::global(), secs(900)).await.unwrap();
        let response = get(&RateLimitLayer::new(limiter, key::global()), "/").await;
        assert_eq!(values(response.headers())[1..], [r#""api";r=0;t=900"#, "9", "0", "900"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn dialects_can_be_switched_off_and_shadow_mode_sends_none() {
    everywhere(&[SlidingWindow], async |world| {
        let layer = RateLimitLayer::new(world.limiter("9/min"), key::global());
        let shadow = world.builder("3/min").shadow(true).build(&world.store).unwrap();
        for (layer, count) in [
            (layer.clone().headers([Dialect::IetfDraft11]), 2),
            (layer.clone().headers([Dialect::XRateLimit]), 3),
            (layer.headers([]), 0),
            (RateLimitLayer::new(shadow, key::global()), 0),
        ] {
            let response = get(&layer, "/").await;
            assert_eq!((response.status(), response.headers().len()), (StatusCode::OK, count));
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_cost_that_fits_no_shard_is_told_the_real_usage() {
    let redis = harness::Redis::start();
    let world = World::in_redis(SlidingWindow, &redis).await;
    let limiter = world.builder("100/min").shards(4).build(&world.store).unwrap();
    let response = get(&RateLimitLayer::new(limiter, key::global()).cost(|_| 30), "/").await;
    assert_eq!(response.status(), StatusCode::TOO_MANY_REQUESTS);
    assert_eq!(values(response.headers())[1..], [r#""api";r=100;t=0"#, "100", "100", ""]);
}
