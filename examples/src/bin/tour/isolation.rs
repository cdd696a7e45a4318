//! A slow dependency, with and without a bulkhead.

use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use axum::{Router, extract::State, routing::get};
use futures_util::future::try_join_all;
use reqwest::{Client, StatusCode};
use tokio::{net::TcpListener, sync::Semaphore};
use tower_bulkhead::{Bulkhead, BulkheadLayer};

use crate::scene::{Scene, millis, wait_until};

const CONNECTIONS: usize = 16;
const SLOW_QUERY: Duration = Duration::from_millis(300);
const FLOOD: usize = 48;
const PERMITS: usize = 8;
const PROFILE_REQUESTS: usize = 5;

/// A pool of connections that both routes share.
struct Database {
    connections: Semaphore,
    queries: AtomicUsize,
}

impl Database {
    async fn query(&self, takes: Duration) {
        self.queries.fetch_add(1, Relaxed);
        let _connection = self.connections.acquire().await;
        tokio::time::sleep(takes).await;
    }
}

pub(crate) async fn run() -> anyhow::Result<Scene<4>> {
    let mut scene = Scene::new(
        "One slow dependency floods one compartment",
        &format!(
            "Two routes share {CONNECTIONS} database connections. \
             {FLOOD} requests for /invoices take {SLOW_QUERY:?} each."
        ),
        ["/invoices has", "/invoices served", "/invoices refused", "slowest /profile"],
    );
    let bulkhead = Bulkhead::builder("invoices").max_concurrent(PERMITS).build()?;
    for (name, bulkhead) in
        [("no bulkhead".to_owned(), None), (format!("a bulkhead of {PERMITS}"), Some(bulkhead))]
    {
        let (served, slowest) = flood(bulkhead).await?;
        scene.row([&name, &served, &(FLOOD - served), &millis(slowest)]);
    }
    Ok(scene)
}

/// Returns how many invoices were served, and the slowest profile meanwhile.
async fn flood(bulkhead: Option<Bulkhead>) -> anyhow::Result<(usize, Duration)> {
    let database =
        Arc::new(Database { connections: Semaphore::new(CONNECTIONS), queries: 0.into() });
    let query =
        |takes| get(move |State(db): State<Arc<Database>>| async move { db.query(takes).await });
    let mut invoices = query(SLOW_QUERY);
    if let Some(bulkhead) = bulkhead.clone() {
        invoices = invoices.layer(BulkheadLayer::new(bulkhead));
    }
    let app = Router::new()
        .route("/invoices", invoices)
        .route("/profile", query(Duration::ZERO))
        .with_state(Arc::clone(&database));

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let server = tokio::spawn(axum::serve(listener, app).into_future());
    let client = Client::builder().no_proxy().build()?;
    let send = |path| client.get(format!("http://{address}{path}")).send();

    let invoices = tokio::spawn(try_join_all((0..FLOOD).map(|_| send("/invoices"))));
    let refused = || bulkhead.as_ref().map_or(0, |bulkhead| bulkhead.snapshot().refused() as usize);
    wait_until("the flood has arrived", || {
        ready(database.queries.load(Relaxed) + refused() == FLOOD)
    })
    .await?;

    let mut slowest = Duration::ZERO;
    for _ in 0..PROFILE_REQUESTS {
        let start = Instant::now();
        send("/profile").await?.error_for_status()?;
        slowest = slowest.max(start.elapsed());
    }
    let served = invoices.await??.iter().filter(|reply| reply.status() == StatusCode::OK).count();
    server.abort();
    Ok((served, slowest))
}
