//! A SaaS API: quotas by plan, a limit for the whole organisation, and a monthly allowance.
//!
//! ```text
//! cargo run --example saas
//! curl -i localhost:3000/usage -H 'x-api-key: demo'
//! ```

use std::collections::HashMap;
use std::env;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::extract::{Request, State};
use axum::{Extension, Router, http::StatusCode, middleware, routing::get};
use tokio::{net::TcpListener, sync::RwLock};
use tower_redis_ratelimit::{
    ConfigError, Key, Quota, Quotas, RateLimitLayer, RateLimiter, Receipts, RedisStore, key,
};

#[derive(Clone, Copy)]
pub(crate) enum Plan {
    Metered { hourly: u64, monthly: u64 },
    Unlimited,
}

pub(crate) const FREE: Plan = Plan::Metered { hourly: 10, monthly: 1_000 };
pub(crate) const PRO: Plan = Plan::Metered { hourly: 100, monthly: 50_000 };

#[derive(Clone)]
pub(crate) struct Account {
    pub(crate) user: u64,
    pub(crate) organisation: u64,
    pub(crate) plan: Plan,
    pub(crate) billed_on: SystemTime,
    pub(crate) renews_on: SystemTime,
}

impl Account {
    fn quotas(&self) -> Result<Quotas, ConfigError> {
        let Plan::Metered { hourly, monthly } = self.plan else { return Ok(Quotas::unlimited()) };
        Quotas::new([Quota::per_hour(hourly), self.per_bill(monthly)])
    }

    fn per_bill(&self, limit: u64) -> Quota {
        Quota::between(limit, self.billed_on, self.renews_on)
    }
}

/// Stands for your database: accounts by API key.
pub(crate) type Accounts = Arc<RwLock<HashMap<String, Account>>>;

pub(crate) fn app(store: &RedisStore, accounts: Accounts) -> Result<Router, ConfigError> {
    let organisations =
        RateLimiter::builder("organisation").quota(Quota::per_hour(200)).build(store)?;
    let limits = RateLimitLayer::new(users(store)?, key::extension(|a: &Account| a.user.into()))
        // Read anew for every request, so an upgrade applies at once, with the usage so far.
        .quotas(|request| request.extensions.get::<Account>()?.quotas().ok())
        .and(organisations, key::extension(|a: &Account| a.organisation.into()));
    Ok(Router::new()
        .route("/usage", get(usage))
        .layer(limits)
        .layer(middleware::map_request_with_state(accounts, authenticate)))
}

/// Its own quota applies only to an account whose billing dates make no sense.
pub(crate) fn users(store: &RedisStore) -> Result<RateLimiter, ConfigError> {
    RateLimiter::builder("user").quota(Quota::per_hour(10)).build(store)
}

async fn authenticate(
    State(accounts): State<Accounts>,
    mut request: Request,
) -> Result<Request, StatusCode> {
    let accounts = accounts.read().await;
    let api_key = request.headers().get("x-api-key").and_then(|value| value.to_str().ok());
    let account = api_key.and_then(|key| accounts.get(key)).ok_or(StatusCode::UNAUTHORIZED)?;
    request.extensions_mut().insert(account.clone());
    Ok(request)
}

async fn usage(Extension(receipts): Extension<Receipts>) -> String {
    match receipts.usage("user").as_slice() {
        [hour, month] => {
            format!("{} left this hour, {} this month\n", hour.remaining(), month.remaining())
        }
        _ => "not counted\n".to_owned(),
    }
}

/// Makes the month's usage at least what your own ledger says. The hourly usage stays as it is.
pub(crate) async fn catch_up(
    users: &RateLimiter,
    account: &Account,
    billed_calls: u64,
) -> anyhow::Result<()> {
    if let Plan::Metered { monthly, .. } = account.plan {
        let month = users.with_quotas(Quotas::new([account.per_bill(monthly)])?);
        month.raise(Key::from(account.user), billed_calls).await?;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let store = RedisStore::open(env::var("REDIS_URL").unwrap_or("redis://127.0.0.1".into()))?;
    store.verify().await?;

    let billed_on = SystemTime::now();
    let renews_on = billed_on + Duration::from_secs(30 * 86_400);
    let account = |user, plan| Account { user, organisation: 1, plan, billed_on, renews_on };
    let accounts = HashMap::from([
        ("demo".to_owned(), account(1, FREE)),
        ("pro".to_owned(), account(2, PRO)),
        ("unlimited".to_owned(), account(3, Plan::Unlimited)),
    ]);
    catch_up(&users(&store)?, &accounts["demo"], 250).await?;

    let listener = TcpListener::bind(env::var("LISTEN").unwrap_or("127.0.0.1:3000".into())).await?;
    println!("listening on {}", listener.local_addr()?);
    Ok(axum::serve(listener, app(&store, Arc::new(accounts.into()))?).await?)
}
