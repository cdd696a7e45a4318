//! Moving a slot between primaries, step by step.

use super::{Cluster, id};
use crate::Redis;
use crate::server::ADMIN;

/// A slot on its way to another primary. Its old owner answers ASK for keys that it doesn't have.
#[derive(Debug)]
#[must_use = "the slot stays half way until `finish`"]
pub struct Migration<'a> {
    cluster: &'a Cluster,
    slot: String,
    source: &'a Redis,
    target: &'a Redis,
}

impl<'a> Migration<'a> {
    pub(super) fn begin(
        cluster: &'a Cluster,
        slot: u16,
        source: &'a Redis,
        target: &'a Redis,
    ) -> Self {
        let slot = slot.to_string();
        target.run::<()>(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &id(source)]);
        source.run::<()>(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &id(target)]);
        Self { cluster, slot, source, target }
    }

    /// Moves the slot's keys, and leaves the slot with its old owner.
    pub fn move_keys(&self) {
        let port = self.target.port().to_string();
        loop {
            let keys: Vec<String> =
                self.source.run(&["CLUSTER", "GETKEYSINSLOT", &self.slot, "100"]);
            if keys.is_empty() {
                return;
            }
            let mut command = vec![
                "MIGRATE",
                "127.0.0.1",
                &port,
                "",
                "0",
                "30000",
                "AUTH2",
                ADMIN,
                ADMIN,
                "KEYS",
            ];
            command.extend(keys.iter().map(String::as_str));
            self.source.run::<()>(&command);
        }
    }

    /// Moves the remaining keys and the slot, waits until all nodes know, and returns the new owner.
    pub fn finish(self) -> &'a Redis {
        self.move_keys();
        let target_id = id(self.target);
        for node in [self.target, self.source] {
            node.run::<()>(&["CLUSTER", "SETSLOT", &self.slot, "NODE", &target_id]);
        }
        self.cluster.wait_until_settled();
        self.target
    }
}
