//! Workers that share a third party's 50 calls a second, over HTTP and gRPC.
//!
//! Start it in two terminals at once, and each takes twice as long:
//!
//! ```text
//! cargo run --example worker_fleet
//! ```

use std::env;
use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

use axum::routing::get;
use examples::SlowInvoices;
use examples::proto::{GetRequest, Invoice};
use examples::proto::{invoices_client::InvoicesClient, invoices_server::InvoicesServer};
use futures_util::future::try_join_all;
use reqwest::header::RETRY_AFTER;
use tokio::net::TcpListener;
use tonic::{service::Routes, transport::Channel};
use tower::Layer;
use tower_redis_ratelimit::{
    Algorithm, FailurePolicy, Key, Quota, RateLimitLayer, RateLimitService, RateLimiter,
    RedisStore, key,
};

/// The longest pause that one answer may impose on the whole fleet.
const MAX_PAUSE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub(crate) struct Partner {
    pub(crate) turns: RateLimiter,
    url: String,
    http: reqwest::Client,
    grpc: InvoicesClient<RateLimitService<Channel>>,
}

impl Partner {
    pub(crate) fn new(store: &RedisStore, address: SocketAddr) -> anyhow::Result<Self> {
        let turns = RateLimiter::builder("partner")
            // Without a burst the calls are evenly spaced, one every 20 ms.
            .algorithm(Algorithm::TokenBucket)
            .quota(Quota::per_second(50).with_burst(1))
            // Redis gives each caller the time of its turn, so nobody polls.
            .max_wait(Duration::from_secs(30))
            // Failing open would spend a quota that is not ours to overspend.
            .on_store_failure(FailurePolicy::Refuse)
            .build(store)?;
        let url = format!("http://{address}");
        let channel = Channel::from_shared(url.clone())?.connect_lazy();
        let paced = RateLimitLayer::new(turns.clone(), key::global()).layer(channel);
        let http = reqwest::Client::builder().no_proxy().build()?;
        Ok(Self { turns, url, http, grpc: InvoicesClient::new(paced) })
    }

    pub(crate) async fn invoice(&self, id: u64) -> Result<Invoice, tonic::Status> {
        Ok(self.grpc.clone().get(GetRequest { id, delay_ms: 0 }).await?.into_inner())
    }

    pub(crate) async fn fetch(&self, path: &str) -> anyhow::Result<String> {
        self.turns.check(Key::global()).await?;
        let response = self.http.get(format!("{}{path}", self.url)).send().await?;
        if let Some(pause) = retry_after(&response) {
            // Every instance stops, and callers that were waiting take new turns after the pause.
            self.turns.block(Key::global(), pause.min(MAX_PAUSE)).await?;
        }
        Ok(response.error_for_status()?.text().await?)
    }
}

/// `Retry-After` is a number of seconds, or a date.
fn retry_after(response: &reqwest::Response) -> Option<Duration> {
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    let until_date =
        || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let store = RedisStore::open(env::var("REDIS_URL").unwrap_or("redis://127.0.0.1".into()))?;
    store.verify().await?;

    // Stands for the third party.
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let partner = Partner::new(&store, listener.local_addr()?)?;
    let routes = Routes::new(InvoicesServer::new(SlowInvoices)).into_axum_router();
    tokio::spawn(axum::serve(listener, routes.route("/rates", get("1.08"))).into_future());

    let start = Instant::now();
    try_join_all((0..10).map(async |worker| {
        for job in 0..10 {
            partner.fetch("/rates").await?;
            partner.invoice(10 * worker + job).await?;
        }
        anyhow::Ok(())
    }))
    .await?;
    println!("ten workers made 200 calls in {:.1?}", start.elapsed());
    Ok(())
}
