//! The one thread that samples every bulkhead's metrics. It ends with the last bulkhead.
//!
//! It is not a task, because a bulkhead needs no runtime, and its numbers matter most when the
//! runtime's threads are blocked.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    thread,
    time::Duration,
};

use crate::{Bulkhead, bulkhead::Shared};

const PERIOD: Duration = Duration::from_millis(50);

/// The thread runs exactly while this is not empty.
static WATCHED: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

fn watched() -> MutexGuard<'static, Vec<Weak<Shared>>> {
    WATCHED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn watch(bulkhead: &Bulkhead) {
    let mut watched = watched();
    if watched.is_empty()
        && let Err(error) = thread::Builder::new().name("bulkhead-stats".to_owned()).spawn(run)
    {
        tracing::warn!(bulkhead = bulkhead.name(), %error, "no thread could start, so only snapshots update its gauges and its count of admissions");
        return;
    }
    watched.push(Arc::downgrade(&bulkhead.0));
}

fn run() {
    loop {
        let alive = {
            let mut watched = watched();
            watched.retain(|bulkhead| bulkhead.strong_count() > 0);
            watched.clone()
        };
        if alive.is_empty() {
            return;
        }
        alive.iter().filter_map(Weak::upgrade).for_each(|shared| super::sample(&Bulkhead(shared)));
        thread::sleep(PERIOD);
    }
}
