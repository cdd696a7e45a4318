//! Ports that stay ours while no server listens on them.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;

/// These and their Cluster bus ports lie below the range that the kernel hands out, so no outgoing
/// connection takes one while its server is down.
const PORTS: Range<u16> = 12_000..22_000;
const CLUSTER_BUS_OFFSET: u16 = 10_000;

/// A free loopback TCP port that no other user of this harness, in any process, gets until it is
/// dropped.
#[derive(Debug)]
pub struct Port {
    number: u16,
    /// The UDP port of the same number serves as a lock, which the kernel frees however we exit.
    _lock: UdpSocket,
}

impl Port {
    /// Reserves a port. Nothing listens on it.
    pub fn reserve() -> Self {
        let mut random = fastrand::Rng::new();
        // Threads of different processes can start with the same seed.
        random.seed(random.get_seed() ^ u64::from(std::process::id()));
        (0..1000).find_map(|_| Self::take(random.u16(PORTS))).expect("no free loopback port")
    }

    /// The port's number.
    pub fn number(&self) -> u16 {
        self.number
    }

    fn take(number: u16) -> Option<Self> {
        let lock = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
        let is_free = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
        (is_free(number) && is_free(number + CLUSTER_BUS_OFFSET))
            .then_some(Self { number, _lock: lock })
    }
}
