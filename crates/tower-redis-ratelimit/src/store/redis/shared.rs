//! What the handles and the tasks of one store have in common.

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::config::{AnyPool, Options};
use super::connection::{Address, Connector};
use super::monitor::Monitor;
use super::tasks::Tasks;
use super::topology::{Routes, Topology};

pub(super) struct Shared {
    pub(super) options: Options,
    pub(super) topology: Topology,
    pub(super) connector: Connector,
    pub(super) routes: ArcSwap<Routes>,
    /// Held while `routes` is replaced, so that no change overwrites another.
    pub(super) rerouting: Mutex<()>,
    /// Signalled on any sign that `routes` may be out of date.
    pub(super) doubt: Notify,
    pub(super) monitor: Monitor,
    pub(super) tasks: Tasks,
}

impl Shared {
    pub(super) fn new(options: Options, topology: Topology, connector: Connector) -> Self {
        Self {
            monitor: Monitor::new(&options.name),
            options,
            topology,
            connector,
            routes: ArcSwap::from_pointee(Routes::unknown()),
            rerouting: Mutex::new(()),
            doubt: Notify::new(),
            tasks: Tasks::default(),
        }
    }

    pub(super) fn with_defaults(pool: AnyPool) -> Self {
        let options = Options::default();
        let connector = Connector::new(options.connect_timeout());
        Self::new(options, Topology::Single(Address::Pool(pool)), connector)
    }
}
