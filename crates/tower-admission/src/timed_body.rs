//! A body that is cut off at its pass's deadline.
//!
//! A server stops polling a body whose reader has stopped reading, so a timer inside it would never
//! be looked at. A task takes the body away instead. That frees what the body holds (a cursor, an
//! upstream stream) along with the pass.

use std::{
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tokio::{
    task::AbortHandle,
    time::{Instant, sleep_until},
};

use crate::{BoxError, Pass, Refusal, reply::grpc};

pub(crate) struct TimedBody<B, P> {
    slot: Arc<Mutex<Slot<B, P>>>,
    timer: AbortHandle,
    /// Whether the cut is reported as a gRPC status instead of as an error.
    trailers: bool,
}

enum Slot<B, P> {
    Open { body: Pin<Box<B>>, pass: P, reader: Waker },
    Cut(Refusal),
    Dropped,
}

impl<B: Send + 'static, P: Pass> TimedBody<B, P> {
    pub(crate) fn new(body: B, pass: P, deadline: Instant, trailers: bool) -> Self {
        let slot = Arc::new(Mutex::new(Slot::Open {
            body: Box::pin(body),
            pass,
            reader: Waker::noop().clone(),
        }));
        let timer = tokio::spawn(cut_at(deadline, Arc::clone(&slot))).abort_handle();
        Self { slot, timer, trailers }
    }
}

async fn cut_at<B, P: Pass>(deadline: Instant, slot: Arc<Mutex<Slot<B, P>>>) {
    sleep_until(deadline).await;
    let mut slot = slot.lock();
    let Slot::Open { pass, .. } = &mut *slot else { return };
    let Some(refusal) = pass.on_deadline() else { return };
    let open = mem::replace(&mut *slot, Slot::Cut(refusal));
    drop(slot);
    if let Slot::Open { body, pass, reader } = open {
        drop((body, pass));
        reader.wake();
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>, P> TimedBody<B, P> {
    pub(crate) fn poll_frame(
        &self,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match &mut *self.slot.lock() {
            Slot::Open { body, reader, .. } => {
                reader.clone_from(cx.waker());
                body.as_mut().poll_frame(cx).map_err(Into::into)
            }
            Slot::Cut(refusal) if self.trailers => {
                Poll::Ready(Some(Ok(Frame::trailers(grpc::trailers(refusal)))))
            }
            Slot::Cut(refusal) => Poll::Ready(Some(Err(refusal.clone().into()))),
            Slot::Dropped => Poll::Ready(None),
        }
    }

    pub(crate) fn is_end_stream(&self) -> bool {
        matches!(&*self.slot.lock(), Slot::Open { body, .. } if body.is_end_stream())
    }

    pub(crate) fn size_hint(&self) -> SizeHint {
        match &*self.slot.lock() {
            Slot::Open { body, .. } => body.size_hint(),
            Slot::Cut(_) | Slot::Dropped => SizeHint::default(),
        }
    }
}

impl<B, P> Drop for TimedBody<B, P> {
    fn drop(&mut self) {
        self.timer.abort();
        // The task lets go of the slot only when it is next scheduled, and the pass is due now.
        let _open = mem::replace(&mut *self.slot.lock(), Slot::Dropped);
    }
}
