//! Finds the primaries, and follows them when they change.

#[cfg(feature = "cluster")]
mod cluster;
mod routes;
#[cfg(feature = "sentinel")]
mod sentinel;

use std::sync::Arc;

#[cfg(fuzzing)]
pub(super) use self::cluster::Layout;
pub(super) use self::routes::Routes;
use super::connection::Address;
use super::node::spawn_driver;
use super::shared::Shared;

pub(super) enum Topology {
    Single(Address),
    /// The nodes to ask first.
    #[cfg(feature = "cluster")]
    Cluster(Vec<Address>),
    #[cfg(feature = "sentinel")]
    Sentinel {
        sentinels: Vec<(Address, redis::RedisConnectionInfo)>,
        primary: String,
    },
}

impl Topology {
    pub(super) fn is_cluster(&self) -> bool {
        match self {
            #[cfg(feature = "cluster")]
            Self::Cluster(_) => true,
            _ => false,
        }
    }
}

/// Keeps the routes current. It never returns.
pub(super) async fn follow(shared: &Arc<Shared>) {
    let stand_in = Arc::clone(shared.routes.load().owner(0));
    spawn_driver(shared, &stand_in);
    match &shared.topology {
        Topology::Single(address) => {
            shared.set_primaries(vec![(address.clone(), Vec::new())]);
            std::future::pending().await
        }
        #[cfg(feature = "cluster")]
        Topology::Cluster(seeds) => cluster::follow(shared, seeds).await,
        #[cfg(feature = "sentinel")]
        Topology::Sentinel { sentinels, primary } => {
            sentinel::follow(shared, sentinels, primary).await
        }
    }
}
