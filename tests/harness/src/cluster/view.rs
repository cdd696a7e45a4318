//! What one node believes about the Cluster.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::Redis;

/// The reply to `CLUSTER NODES`, by port, without what differs between nodes that agree.
#[derive(Debug, PartialEq)]
pub(super) struct View(BTreeMap<u16, Node>);

#[derive(Debug, PartialEq)]
struct Node {
    id: String,
    primary_id: String,
    slots: Vec<RangeInclusive<u16>>,
}

impl View {
    pub(super) fn of(node: &Redis) -> Self {
        Self(node.run::<String>(&["CLUSTER", "NODES"]).lines().filter_map(parse_node).collect())
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn owns_slots(&self, port: u16) -> bool {
        self.0.get(&port).is_some_and(|node| !node.slots.is_empty())
    }

    pub(super) fn owner(&self, slot: u16) -> Option<u16> {
        self.port_where(|node| node.slots.iter().any(|range| range.contains(&slot)))
    }

    pub(super) fn replica_of(&self, port: u16) -> Option<u16> {
        let primary = self.0.get(&port)?;
        self.port_where(|node| node.primary_id == primary.id)
    }

    fn port_where(&self, matches: impl Fn(&Node) -> bool) -> Option<u16> {
        self.0.iter().find(|(_, node)| matches(node)).map(|(&port, _)| port)
    }
}

/// `None` for a node that is still being met.
fn parse_node(line: &str) -> Option<(u16, Node)> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    let [id, address, flags, primary_id, _ping, _pong, _epoch, _link, slots @ ..] = &fields[..]
    else {
        panic!("not a line of CLUSTER NODES: {line}");
    };
    let port = address.split_once('@')?.0.rsplit_once(':')?.1.parse().ok()?;
    let slots = slots.iter().filter_map(|range| parse_slots(range)).collect();
    let node = Node { id: (*id).to_owned(), primary_id: (*primary_id).to_owned(), slots };
    (!flags.contains("handshake")).then_some((port, node))
}

/// `None` for the bracketed note on a slot that is being migrated.
fn parse_slots(range: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    Some(first.parse().ok()?..=last.parse().ok()?)
}
