//! A tonic service that calls three dependencies, each with a bulkhead, a quota, a timeout and retries.
//!
//! ```text
//! cargo run --example three_dependencies
//! ```

use std::collections::BTreeMap;
use std::env;
use std::time::Duration;

use examples::SlowInvoices;
use examples::proto::invoices_server::{Invoices, InvoicesServer};
use examples::proto::{ExportRequest, GetRequest, Invoice, invoices_client::InvoicesClient};
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tonic::transport::{Channel, Server, server::TcpIncoming};
use tonic::{Code, Request, Response, Status, Streaming};
use tower::ServiceBuilder;
use tower_bulkhead::{Bulkhead, BulkheadLayer, BulkheadService};
use tower_redis_ratelimit::{
    Quota, RateLimitLayer, RateLimitService, RateLimiter, RedisStore, Refusal, key,
};

const BACKOFFS: [Duration; 2] = [Duration::from_millis(20), Duration::from_millis(80)];

/// What we allow ourselves of one dependency.
#[derive(Clone, Copy)]
pub(crate) struct Budget {
    /// On this instance.
    pub(crate) max_concurrent: usize,
    /// On all instances together.
    pub(crate) quota: Quota,
    /// For each attempt.
    pub(crate) timeout: Duration,
}

pub(crate) struct Dependency {
    pub(crate) bulkhead: Bulkhead,
    client: InvoicesClient<BulkheadService<RateLimitService<Channel>>>,
    timeout: Duration,
}

impl Dependency {
    pub(crate) fn new(
        name: &str,
        channel: Channel,
        budget: Budget,
        store: &RedisStore,
    ) -> anyhow::Result<Self> {
        let bulkhead = Bulkhead::builder(name).max_concurrent(budget.max_concurrent).build()?;
        let limiter = RateLimiter::builder(name).quota(budget.quota).build(store)?;
        // The bulkhead comes first, so that a call which it refuses spends no quota.
        let guarded = ServiceBuilder::new()
            .layer(BulkheadLayer::new(bulkhead.clone()))
            .layer(RateLimitLayer::new(limiter, key::global()))
            .service(channel);
        Ok(Self { bulkhead, client: InvoicesClient::new(guarded), timeout: budget.timeout })
    }

    async fn get(&self, request: GetRequest) -> Result<Invoice, Status> {
        let mut backoffs = BACKOFFS.into_iter();
        loop {
            let status = match timeout(self.timeout, self.client.clone().get(request)).await {
                Ok(Ok(response)) => return Ok(response.into_inner()),
                Ok(Err(status)) => status,
                Err(_) => Status::unavailable("no answer in time"),
            };
            // Our own full bulkhead says UNAVAILABLE too, and a retry would only add to its load.
            let ours = Refusal::from_status(&status).is_some();
            // With this, the dependency says that the call must not be repeated.
            let last = status.metadata().get("grpc-retry-pushback-ms").is_some_and(|ms| ms == "-1");
            match backoffs.next() {
                Some(backoff) if status.code() == Code::Unavailable && !ours && !last => {
                    sleep(backoff).await
                }
                _ => return Err(self.for_our_caller(&status)),
            }
        }
    }

    /// Whichever quota is spent, it is not our caller's. The dependency's metadata stays behind.
    fn for_our_caller(&self, status: &Status) -> Status {
        let name = self.bulkhead.name();
        match (Refusal::from_status(status), status.code()) {
            (Some(_), _) => Status::unavailable(format!("we are sparing {name}")),
            (None, Code::ResourceExhausted | Code::Unavailable) => {
                Status::unavailable(format!("{name} is unavailable"))
            }
            (None, code) => Status::new(code, status.message()),
        }
    }
}

pub(crate) struct Billing {
    pub(crate) ledger: Dependency,
    pub(crate) tax: Dependency,
    pub(crate) shipping: Dependency,
}

#[tonic::async_trait]
impl Invoices for Billing {
    type ExportStream = Streaming<Invoice>;

    async fn get(&self, request: Request<GetRequest>) -> Result<Response<Invoice>, Status> {
        let request = request.into_inner();
        let (goods, tax, shipping) = tokio::try_join!(
            self.ledger.get(request),
            self.tax.get(request),
            self.shipping.get(request)
        )?;
        Ok(Response::new(Invoice { cents: goods.cents + tax.cents + shipping.cents, ..goods }))
    }

    /// The stream holds one of the ledger's permits until it ends.
    async fn export(
        &self,
        request: Request<ExportRequest>,
    ) -> Result<Response<Self::ExportStream>, Status> {
        let response = self.ledger.client.clone().export(request.into_inner()).await;
        let response = response.map_err(|status| self.ledger.for_our_caller(&status))?;
        Ok(Response::new(response.into_inner()))
    }
}

/// Serves `service` on a free port, and returns a channel to it.
pub(crate) fn serve(service: impl Invoices) -> anyhow::Result<Channel> {
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?;
    let channel = Channel::from_shared(format!("http://{}", incoming.local_addr()?))?;
    tokio::spawn(Server::builder().serve_with_incoming(InvoicesServer::new(service), incoming));
    Ok(channel.connect_lazy())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let store = RedisStore::open(env::var("REDIS_URL").unwrap_or("redis://127.0.0.1".into()))?;
    store.verify().await?;

    let dependency = |name, max_concurrent| {
        let (quota, timeout) = (Quota::per_second(500), Duration::from_secs(1));
        Dependency::new(
            name,
            serve(SlowInvoices)?,
            Budget { max_concurrent, quota, timeout },
            &store,
        )
    };
    let client = InvoicesClient::new(serve(Billing {
        ledger: dependency("ledger", 32)?,
        tax: dependency("tax", 4)?,
        shipping: dependency("shipping", 16)?,
    })?);

    let calls = (0..10).map(async |id| client.clone().get(GetRequest { id, delay_ms: 200 }).await);
    let mut outcomes = BTreeMap::<String, u32>::new();
    for outcome in join_all(calls).await {
        let words = outcome.map_or_else(|status| status.message().to_owned(), |_| "ok".to_owned());
        *outcomes.entry(words).or_default() += 1;
    }
    println!("ten slow calls at once: {outcomes:?}");
    Ok(())
}
