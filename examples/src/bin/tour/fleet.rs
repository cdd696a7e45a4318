//! A limit on each instance, against one limit for all.

use tower_redis_ratelimit::{MemoryStore, Quota, RateLimiter};

use crate::scene::{Scene, admitted};
use crate::stores::Stores;

const INSTANCES: usize = 10;
const QUOTA: Quota = Quota::per_minute(100);
const REQUESTS: usize = 2000;

pub(crate) async fn run(stores: &Stores) -> anyhow::Result<Scene<2>> {
    let limiter = RateLimiter::builder("fleet").quota(QUOTA);
    let (mut separate, mut shared) = (Vec::new(), Vec::new());
    for _ in 0..INSTANCES {
        separate.push(limiter.clone().build(MemoryStore::new())?);
        shared.push(limiter.clone().build(stores.connect().await?)?);
    }

    let mut scene = Scene::new(
        "The limit holds across a fleet",
        &format!("A client with {QUOTA} spreads {REQUESTS} requests over {INSTANCES} instances."),
        ["The instances have", "admitted"],
    );
    scene.row([&"a limit each", &admitted(&separate, "client", REQUESTS).await]);
    scene.row([&"one shared limit", &admitted(&shared, "client", REQUESTS).await]);
    Ok(scene)
}
