//! A node's task: connects, serves until the connection is of no more use, and connects again.

use std::future::{pending, poll_fn};
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::Node;
use super::session::Session;
use crate::store::redis::shared::Shared;

/// From the start of one attempt to connect to the next. It varies, so that a fleet spreads out.
const RETRY_MILLIS: Range<u64> = 200..400;

/// The same after a connection that was in good order when it closed. Calls are waiting then.
const REDIAL: Duration = Duration::from_millis(20);

pub(crate) fn spawn_driver(shared: &Arc<Shared>, node: &Arc<Node>) {
    let driver = Driver { shared: Arc::clone(shared), node: Arc::clone(node) };
    tokio::spawn(async move { driver.node.bell.run(driver.run()).await });
}

struct Driver {
    shared: Arc<Shared>,
    node: Arc<Node>,
}

impl Driver {
    async fn run(&self) {
        let (shared, node) = (&self.shared, &*self.node);
        let Some(address) = &node.address else {
            self.meanwhile(pending::<()>()).await;
            return;
        };
        loop {
            let started = Instant::now();
            let verifiers = node.take_verifiers();
            match self.meanwhile(shared.connector.connect(address)).await {
                Some(Ok(link)) => {
                    let mut session = Session::new(shared, node, address, link, verifiers);
                    poll_fn(|cx| session.poll(cx)).await;
                }
                Some(Err(error)) => node.open_breaker(shared, &error, verifiers),
                None => return,
            }
            let retry = Duration::from_millis(fastrand::u64(RETRY_MILLIS));
            let pause = if node.is_usable() { REDIAL } else { retry };
            if self.meanwhile(sleep_until(started + pause)).await.is_none() {
                return;
            }
        }
    }

    /// Waits for `work`, failing calls while the breaker is open. `None` if the node is retired.
    async fn meanwhile<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        poll_fn(|cx| {
            if self.node.is_retired() {
                return Poll::Ready(None);
            }
            self.node.turn_away(&self.shared);
            work.as_mut().poll(cx).map(Some)
        })
        .await
    }
}

impl Drop for Driver {
    /// If the driver has panicked, nothing would empty its inbox, so everything starts afresh.
    fn drop(&mut self) {
        if !self.node.is_retired() {
            self.shared.tasks.stop();
        }
    }
}
