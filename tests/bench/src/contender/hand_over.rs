//! One permit that goes round waiting compartments, polled by hand so that no scheduler is timed.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::task::coop::unconstrained;
use tower_bulkhead::{Bulkhead, Key, Permit};

use crate::caller::{Decide, Instance};

/// The longest that a round can last, and more.
const MAX_WAIT: Duration = Duration::from_secs(3_600);

type Waiter = Pin<Box<dyn Future<Output = (Key, Permit)> + Send>>;

pub(super) fn among(waiting: usize) -> Instance {
    Instance::from_fn(move || Ring::new(waiting))
}

struct Ring {
    bulkhead: Bulkhead,
    waiters: VecDeque<Waiter>,
    holder: Option<(Key, Permit)>,
}

impl Ring {
    fn new(waiting: usize) -> Self {
        let builder = Bulkhead::builder("tenants").max_concurrent(1).max_per_key(1);
        let bulkhead = builder.max_queued(waiting).max_wait(MAX_WAIT).build();
        let bulkhead = bulkhead.expect("a valid bulkhead");
        let permit = bulkhead.claim().key(0).try_acquire().expect("a free permit");
        let mut ring =
            Self { bulkhead, waiters: VecDeque::new(), holder: Some((0.into(), permit)) };
        (1..=waiting as u64).for_each(|tenant| ring.enqueue(tenant.into()));
        assert_eq!(ring.bulkhead.snapshot().active_keys(), waiting + 1);
        ring
    }

    fn enqueue(&mut self, key: Key) {
        let bulkhead = self.bulkhead.clone();
        // Out of budget, tokio would skip the timer that a real waiter pays for.
        let mut waiter: Waiter = Box::pin(unconstrained(async move {
            let permit = bulkhead.claim().key(key.clone()).acquire().await;
            (key, permit.expect("the queue has room"))
        }));
        assert!(poll(&mut waiter).is_pending(), "a second permit was given");
        self.waiters.push_back(waiter);
    }
}

impl Decide for Ring {
    /// The holder lets go, the next in turn takes over, and the former queues again.
    async fn decide(&mut self, _: usize) -> bool {
        let (key, permit) = self.holder.take().expect("a holder");
        drop(permit);
        let mut next = self.waiters.pop_front().expect("a waiter");
        let Poll::Ready(holder) = poll(&mut next) else { panic!("the permit went out of turn") };
        self.holder = Some(holder);
        self.enqueue(key);
        true
    }
}

fn poll(waiter: &mut Waiter) -> Poll<(Key, Permit)> {
    waiter.as_mut().poll(&mut Context::from_waker(Waker::noop()))
}
