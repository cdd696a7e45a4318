//! Which node serves which slot.
//!
//! A node is retired only after routes without it are in place, so a call that a retired node gives
//! back always finds another.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::store::redis::connection::Address;
use crate::store::redis::node::{Node, Parcel, spawn_driver};
use crate::store::redis::shared::Shared;
use crate::store::redis::slot;

/// A primary, with its slots if it is part of a Cluster.
pub(super) type Primary = (Address, Vec<RangeInclusive<u16>>);

#[derive(Clone)]
pub(crate) struct Routes {
    /// Never empty.
    primaries: Vec<Arc<Node>>,
    /// An index into `primaries` for each slot. Empty if there is only one.
    owners: Vec<u16>,
    /// Nodes known only from redirects, such as one that is importing its first slot.
    guests: Vec<Arc<Node>>,
}

impl Routes {
    /// Routes to a stand-in, where calls wait until the primaries are known.
    pub(crate) fn unknown() -> Self {
        Self { primaries: vec![Node::new(None)], owners: Vec::new(), guests: Vec::new() }
    }

    fn are_known(&self) -> bool {
        self.primaries[0].address.is_some()
    }

    pub(crate) fn primaries(&self) -> &[Arc<Node>] {
        &self.primaries
    }

    /// A slot that nobody serves goes to the first primary, which says so.
    pub(crate) fn owner(&self, slot: u16) -> &Arc<Node> {
        &self.primaries[self.owners.get(usize::from(slot)).map_or(0, |&index| usize::from(index))]
    }

    /// Retires every node, and returns what they had not sent.
    pub(crate) fn retire(&self) -> Vec<Parcel> {
        self.nodes().flat_map(|node| node.retire()).collect()
    }

    fn nodes(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.primaries.iter().chain(&self.guests)
    }

    fn find(&self, address: &Address) -> Option<&Arc<Node>> {
        self.nodes().find(|node| node.address.as_ref() == Some(address))
    }
}

impl Shared {
    pub(crate) fn route(&self, mut parcel: Parcel) {
        let slot = parcel.slot();
        while let Err(returned) = self.routes.load().owner(slot).post(parcel) {
            parcel = returned;
        }
    }

    /// Sends `parcel` to the node at `address`, whatever the routes say.
    pub(crate) fn redirect(self: &Arc<Self>, parcel: Parcel, address: &Address) {
        let Some(node) = self.node_at(address) else { return self.route(parcel) };
        node.redirected_to.store(true, Ordering::Relaxed);
        if let Err(parcel) = node.post(parcel) {
            self.route(parcel);
        }
    }

    fn node_at(self: &Arc<Self>, address: &Address) -> Option<Arc<Node>> {
        let rerouting = self.rerouting.lock();
        let routes = self.routes.load();
        if let Some(node) = routes.find(address) {
            return Some(Arc::clone(node));
        }
        if !self.topology.is_cluster() || !routes.are_known() {
            return None;
        }
        let guest = Node::new(Some(address.clone()));
        let mut routes = Routes::clone(&routes);
        routes.guests.push(Arc::clone(&guest));
        self.routes.store(Arc::new(routes));
        drop(rerouting);
        spawn_driver(self, &guest);
        Some(guest)
    }

    /// Routes to `primaries`, of which there is at least one, keeping the connections that exist.
    pub(super) fn set_primaries(self: &Arc<Self>, primaries: Vec<Primary>) {
        let rerouting = self.rerouting.lock();
        let old = self.routes.load_full();
        let slots = if primaries.len() > 1 { slot::COUNT } else { 0 };
        let mut new =
            Routes { primaries: Vec::new(), owners: vec![0; slots.into()], guests: Vec::new() };
        for ((address, slots), index) in primaries.into_iter().zip(0..slot::COUNT) {
            for range in &slots {
                let range = usize::from(*range.start())..=usize::from(*range.end());
                new.owners.get_mut(range).unwrap_or_default().fill(index);
            }
            let node = old.find(&address).cloned().unwrap_or_else(|| Node::new(Some(address)));
            *node.slots.lock() = slots;
            new.primaries.push(node);
        }
        let mut retiring = Vec::new();
        for node in old.nodes().filter(|node| !contains(&new.primaries, node)) {
            let is_needed = self.topology.is_cluster() && node.was_redirected_to();
            if is_needed { &mut new.guests } else { &mut retiring }.push(Arc::clone(node));
        }
        let new = Arc::new(new);
        self.routes.store(Arc::clone(&new));
        drop(rerouting);

        self.review_health();
        let takes_over = self.monitor.ever_usable();
        for node in new.primaries.iter().filter(|node| !contains(&old.primaries, node)) {
            if takes_over {
                node.take_over(self);
            }
            if !contains(&old.guests, node) {
                spawn_driver(self, node);
            }
        }
        retiring.iter().flat_map(|node| node.retire()).for_each(|parcel| self.route(parcel));
    }

    /// Reports why the primaries could not be found. Once some are known, they speak for themselves.
    #[cfg(any(feature = "cluster", feature = "sentinel"))]
    pub(super) fn primaries_not_found(&self, error: &crate::store::StoreError) {
        let routes = self.routes.load_full();
        if !routes.are_known() {
            routes.owner(0).not_found(self, error);
        }
    }

    /// Goes back to not knowing the primaries, and returns the routes that were in use.
    pub(crate) fn forget_routes(&self) -> Arc<Routes> {
        let rerouting = self.rerouting.lock();
        let old = self.routes.swap(Arc::new(Routes::unknown()));
        drop(rerouting);
        self.monitor.stopped();
        old
    }
}

fn contains(nodes: &[Arc<Node>], node: &Arc<Node>) -> bool {
    nodes.iter().any(|other| Arc::ptr_eq(other, node))
}
