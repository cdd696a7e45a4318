use std::{
    convert::Infallible,
    future::{pending, ready},
    sync::mpsc::{self, Receiver},
    thread,
};

use tokio::sync::oneshot;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_bulkhead::{Bulkhead, Reason, Refusal, ThreadPoolLayer};
use tracing::{Instrument, Span};

use crate::support::{ms, sized, until};

/// Work that says when it has started, and then blocks its thread until it is let go.
struct Blocking(oneshot::Sender<()>, Receiver<()>);

impl Blocking {
    fn new() -> (Self, oneshot::Receiver<()>, mpsc::Sender<()>) {
        let ((starting, started), (let_go, held)) = (oneshot::channel(), mpsc::channel());
        (Self(starting, held), started, let_go)
    }

    fn run(self) {
        self.0.send(()).unwrap();
        self.1.recv().unwrap_err();
    }
}

struct Job(Box<dyn FnOnce() + Send>);

/// Starts the work through the layer, or directly.
fn start(
    bulkhead: &Bulkhead,
    layered: bool,
    work: impl FnOnce() + Send + 'static,
) -> tokio::task::JoinHandle<Result<(), Refusal>> {
    let bulkhead = bulkhead.clone();
    let call = async move {
        if !layered {
            return bulkhead.run_blocking(work).await;
        }
        // This blocks in `call` itself, before there is a future.
        let inner = service_fn(|Job(work)| {
            work();
            ready(Ok::<_, Infallible>(()))
        });
        let mut service = ThreadPoolLayer::for_any_request(bulkhead, 1).unwrap().layer(inner);
        let call = service.call(Job(Box::new(work)));
        call.await.map_err(|error| *error.downcast().unwrap())
    };
    tokio::spawn(call.in_current_span())
}

#[tokio::test]
async fn blocked_work_keeps_its_permit_after_the_caller_has_left() {
    for layered in [true, false] {
        let bulkhead = sized(1).build().unwrap();
        let (work, started, let_go) = Blocking::new();
        let caller = start(&bulkhead, layered, || work.run());
        started.await.unwrap();
        caller.abort();
        assert!(caller.await.unwrap_err().is_cancelled());
        assert_eq!(
            start(&bulkhead, layered, || ()).await.unwrap().unwrap_err().reason(),
            Reason::Full
        );
        drop(let_go);
        until(|| bulkhead.snapshot().in_use() == 0).await;
    }
}

#[tokio::test]
async fn max_hold_answers_the_caller_and_blocked_work_keeps_its_permit() {
    for layered in [true, false] {
        let bulkhead = sized(1).max_hold(ms(60_000)).build().unwrap();
        let (work, started, let_go) = Blocking::new();
        let caller = start(&bulkhead, layered, || work.run());
        started.await.unwrap();
        tokio::time::pause();
        tokio::time::advance(ms(60_001)).await;
        tokio::time::resume();
        assert_eq!(caller.await.unwrap().unwrap_err().reason(), Reason::HeldTooLong);
        assert_eq!(bulkhead.snapshot().in_use(), 1);
        drop(let_go);
        until(|| bulkhead.snapshot().in_use() == 0).await;
    }
}

#[tokio::test]
async fn a_panic_reaches_the_caller_and_frees_the_permit() {
    for layered in [true, false] {
        let bulkhead = sized(1).build().unwrap();
        let panic =
            start(&bulkhead, layered, || panic!("the report")).await.unwrap_err().into_panic();
        assert_eq!(panic.downcast_ref(), Some(&"the report"));
        start(&bulkhead, layered, || ()).await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn the_callers_span_carries_over() {
    let _subscriber = tracing::subscriber::set_default(tracing_subscriber::registry());
    for layered in [true, false] {
        let work = || assert_eq!(Span::current().metadata().unwrap().name(), "request");
        let caller = tracing::info_span!("request")
            .in_scope(|| start(&sized(1).build().unwrap(), layered, work));
        caller.await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn calls_run_on_named_threads_with_timers_unless_they_are_skipped() {
    let inner = service_fn(|_: bool| async {
        tokio::time::sleep(ms(1)).await;
        Ok::<_, Infallible>(thread::current())
    });
    let layer = ThreadPoolLayer::for_any_request(sized(1).build().unwrap(), 1)
        .unwrap()
        .skip(|skip: &bool| *skip);
    assert_eq!(layer.layer(inner).oneshot(false).await.unwrap().name(), Some("test"));
    assert_eq!(layer.layer(inner).oneshot(true).await.unwrap().id(), thread::current().id());
}

#[tokio::test]
async fn work_that_awaits_is_dropped_when_its_caller_leaves() {
    let bulkhead = sized(1).build().unwrap();
    let inner = service_fn(|started: oneshot::Sender<()>| async {
        started.send(()).unwrap();
        pending::<Result<(), Infallible>>().await
    });
    let mut service = ThreadPoolLayer::for_any_request(bulkhead.clone(), 1).unwrap().layer(inner);
    let (starting, started) = oneshot::channel();
    let call = service.call(starting);
    started.await.unwrap();
    drop(call);
    until(|| bulkhead.snapshot().in_use() == 0).await;
}

#[tokio::test]
async fn work_may_block_on_a_runtime_of_its_own_as_blocking_clients_do() {
    for layered in [true, false] {
        let work = || {
            let own = tokio::runtime::Builder::new_current_thread().build().unwrap();
            assert_eq!(own.block_on(ready(7)), 7);
        };
        start(&sized(1).build().unwrap(), layered, work).await.unwrap().unwrap();
    }
}
