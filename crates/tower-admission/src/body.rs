//! The response body, which keeps the call's pass until it ends.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use crate::{BoxError, Pass, timed_body::TimedBody};

pin_project! {
    /// The body of a layer's response: the inner service's, or a refusal's.
    ///
    /// It gives up the call's permit when it ends, fails or is dropped.
    pub struct ResponseBody<B, P> {
        #[pin]
        kind: Kind<B, P>,
    }
}

pin_project! {
    #[project = KindProjection]
    enum Kind<B, P> {
        // `body` is declared before `pass`, so that the work is dropped before what covers it.
        Inner { #[pin] body: B, pass: Option<P> },
        Timed { body: TimedBody<B, P> },
        Refusal { text: Bytes },
        Ended,
    }
}

impl<B, P> ResponseBody<B, P> {
    #[inline]
    pub(crate) fn new(body: B, pass: Option<P>, trailers: bool) -> Self
    where
        B: Send + 'static,
        P: Pass,
    {
        let kind = match (pass.as_ref().and_then(Pass::deadline), pass) {
            (Some(deadline), Some(pass)) => {
                Kind::Timed { body: TimedBody::new(body, pass, deadline, trailers) }
            }
            (_, pass) => Kind::Inner { body, pass },
        };
        Self { kind }
    }

    pub(crate) fn refusal(text: Bytes) -> Self {
        Self { kind: if text.is_empty() { Kind::Ended } else { Kind::Refusal { text } } }
    }
}

impl<B, P> Body for ResponseBody<B, P>
where
    B: Body<Data = Bytes>,
    B::Error: Into<BoxError>,
{
    type Data = Bytes;
    type Error = BoxError;

    #[inline]
    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = match self.as_mut().project().kind.project() {
            KindProjection::Inner { body, .. } => {
                ready!(body.poll_frame(cx)).map(|frame| frame.map_err(Into::into))
            }
            KindProjection::Timed { body } => ready!(body.poll_frame(cx)),
            KindProjection::Refusal { text } => Some(Ok(Frame::data(std::mem::take(text)))),
            KindProjection::Ended => None,
        };
        // A reader need not poll again after the last frame, and may keep the body for long after.
        let more = matches!(&frame, Some(Ok(frame)) if frame.is_data()) && !self.is_end_stream();
        if !more {
            self.project().kind.set(Kind::Ended);
        }
        Poll::Ready(frame)
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Inner { body, .. } => body.is_end_stream(),
            Kind::Timed { body } => body.is_end_stream(),
            Kind::Refusal { text } => text.is_empty(),
            Kind::Ended => true,
        }
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Inner { body, .. } => body.size_hint(),
            Kind::Timed { body } => body.size_hint(),
            Kind::Refusal { text } => SizeHint::with_exact(text.len() as u64),
            Kind::Ended => SizeHint::with_exact(0),
        }
    }
}

/// An empty body, which layers that answer by themselves (CORS, timeouts, interceptors) ask for.
impl<B, P> Default for ResponseBody<B, P> {
    fn default() -> Self {
        Self { kind: Kind::Ended }
    }
}

impl<B, P> fmt::Debug for ResponseBody<B, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
