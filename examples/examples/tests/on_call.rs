use std::sync::mpsc;
use std::time::Duration;

use clap::Parser;
use harness::{Port, Redis};
use tower_redis_ratelimit::{Key, Outcome, Quota, RateLimiter, RateLimiterBuilder, Source};

use crate::example::on_call::{Args, run};
use crate::store;

/// How long an instance may go on refusing from what it last heard.
const RECHECK: Duration = Duration::from_secs(1);

fn api() -> RateLimiterBuilder {
    RateLimiter::builder("api").quota(Quota::per_hour(3))
}

async fn tool(url: &str, command: &str) -> anyhow::Result<String> {
    let line = format!("on_call --redis {url} --limiter api --quotas 3/h {command}");
    run(Args::try_parse_from(line.split(' '))?).await
}

async fn admitted(fleet: &[RateLimiter]) -> Vec<bool> {
    futures_util::future::join_all(fleet.iter().map(async |each| each.check("acme").await.is_ok()))
        .await
}

#[tokio::test]
async fn each_command_reaches_every_instance_within_a_second() {
    let redis = Redis::start();
    let instance = async || api().build(store(redis.url()).await).unwrap();
    let fleet = [instance().await, instance().await];
    let tool = async |command| tool(&redis.url(), command).await.unwrap();
    for _ in 0..3 {
        admitted(&fleet).await;
    }
    assert_eq!(admitted(&fleet).await, [false; 2]);
    assert_eq!(tool("peek text:acme").await, "3/h: 3 used, 0 left\n");

    assert_eq!(tool("reset text:acme").await, "3/h: 0 used, 3 left\n");
    assert!(tool("block text:acme 15min").await.ends_with("blocked for 15m\n"));
    tokio::time::sleep(RECHECK).await;
    assert_eq!(admitted(&fleet).await, [false; 2]);

    assert_eq!(tool("unblock text:acme").await, "3/h: 0 used, 3 left\n");
    tokio::time::sleep(RECHECK).await;
    assert_eq!(admitted(&fleet).await, [true; 2], "both the reset and the unblock have arrived");

    tool("block text:acme 1h").await;
    assert_eq!(admitted(&fleet).await, [false; 2], "a block needs no wait");
    assert_eq!(tool("unblock text:acme").await, "3/h: 2 used, 1 left\n");
}

#[tokio::test]
async fn the_service_says_who_is_refused_and_why_in_words_that_the_tool_takes() {
    let redis = Redis::start();
    let (log, logged) = mpsc::channel();
    let limiter = api().on_decision(move |it| {
        let what = (it.limiter().to_owned(), it.quota(), it.cost(), it.key().fingerprint());
        log.send((what, it.outcome(), it.source())).unwrap();
    });
    let limiter = limiter.build(store(redis.url()).await).unwrap();
    let noisy = Key::secret("an API key");
    for key in [&noisy; 5].into_iter().chain([&Key::new("acme"); 2]) {
        drop(limiter.check_cost(key.clone(), 2).await);
    }

    let logged: Vec<_> = logged.try_iter().collect();
    let what = ("api".to_owned(), Some(Quota::per_hour(3)), 2, noisy.fingerprint());
    assert_eq!(logged.len(), 7);
    assert_eq!(logged[0], (what.clone(), Outcome::Admitted, Source::Store));
    assert_eq!((&logged[4].0, logged[4].1), (&what, Outcome::OverQuota));

    let most = limiter.most_refused(5);
    assert_eq!(most, [(noisy, 4), (Key::new("acme"), 1)]);
    let shown = tool(&redis.url(), &format!("peek {}", most[0].0)).await.unwrap();
    assert_eq!(shown, "3/h: 2 used, 1 left\n");
}

#[tokio::test]
async fn bad_input_and_an_absent_redis_are_errors_that_say_why() {
    let port = Port::reserve();
    let url = format!("redis://127.0.0.1:{}", port.number());
    for (command, words) in [
        ("peek acme", "text:"),
        ("block text:acme soon", "expected number"),
        ("--algorithm leaky peek text:acme", "token-bucket"),
        ("peek text:acme", "refused"),
    ] {
        let error = tool(&url, command).await.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
