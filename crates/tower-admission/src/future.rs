//! The life of one call: admit, ready, call, finish.
//!
//! A call goes as far as it can in `Service::call`. One that is admitted at once by a ready inner
//! service is therefore neither boxed nor given a clone of that service. Any other takes a
//! [`Detour`], which is boxed so that the usual future has no room for a request to be moved about.

use std::{
    fmt,
    marker::PhantomData,
    mem,
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use pin_project_lite::pin_project;
use tokio::time::{Sleep, sleep_until};
use tower_service::Service;

use crate::{
    Dispatch, Inline, Pass, Verdict,
    detour::{Detour, Ending},
    mode::Mode,
    reply::Reply,
};

pin_project! {
    /// The response future of a layer's service.
    ///
    /// # Cancellation
    ///
    /// Dropping it gives up whatever the call holds: its place in a queue, or its permit.
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<S, Req, P, M, D = Inline>
    where
        S: Service<Req>,
        D: Dispatch<S, Req, P>,
    {
        // These two come before `pass`, so that the work is dropped before what covers it.
        detour: Option<Box<Detour<S, Req, P>>>,
        #[pin]
        call: Option<D::Future>,
        pass: Option<P>,
        timer: Option<Pin<Box<Sleep>>>,
        reply: Reply,
        mode: PhantomData<fn() -> M>,
    }
}

impl<S, Req, P, M, D> ResponseFuture<S, Req, P, M, D>
where
    S: Service<Req> + Clone,
    M: Mode<Req, S::Response, S::Error, P>,
    D: Dispatch<S, Req, P>,
{
    #[inline]
    pub(crate) fn start(verdict: Verdict<P>, inner: &mut S, request: Req, reply: Reply) -> Self {
        let detour = match verdict {
            Verdict::Admit(pass) => return Self::admitted(Some(pass), inner, request, reply),
            Verdict::Skip => return Self::admitted(None, inner, request, reply),
            Verdict::Refuse(denial) => Detour::ended(Ending::Refused(denial)),
            Verdict::Wait(wait) => Detour::waiting(Some(wait), inner.clone(), request),
        };
        Self { detour: Some(detour), call: None, pass: None, timer: None, reply, mode: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn admitted(
        mut pass: Option<P>,
        inner: &mut S,
        mut request: Req,
        reply: Reply,
    ) -> Self {
        if let Some(pass) = &mut pass {
            M::enter(&mut request, pass);
        }
        // No waker is at hand here. A service that isn't ready is asked again at the first poll.
        let (detour, call) = match inner.poll_ready(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(())) => (None, Some(D::call(inner, request, pass.as_ref()))),
            Poll::Ready(Err(error)) => {
                // A service that has failed may not be polled again.
                *inner = inner.clone();
                (Some(Detour::ended(Ending::Failed(error))), None)
            }
            // The one that was polled may be in line for capacity, so it goes with the request.
            Poll::Pending => {
                (Some(Detour::waiting(None, mem::replace(inner, inner.clone()), request)), None)
            }
        };
        Self { detour, call, pass, timer: None, reply, mode: PhantomData }
    }
}

impl<S, Req, P, M, D> Future for ResponseFuture<S, Req, P, M, D>
where
    S: Service<Req>,
    P: Pass,
    M: Mode<Req, S::Response, S::Error, P>,
    D: Dispatch<S, Req, P>,
{
    type Output = Result<M::Response, M::Error>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if self.detour.is_some() {
            match self.as_mut().poll_detour(cx) {
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(ending)) => return Poll::Ready(self.end(ending)),
                Poll::Pending => return self.poll_deadline(cx),
            }
        }
        let mut this = self.as_mut().project();
        // Polled after its end, it behaves as a fused future does.
        match this.call.as_mut().as_pin_mut().map_or(Poll::Pending, |call| call.poll(cx)) {
            Poll::Ready(Ok(response)) => {
                this.call.set(None);
                Poll::Ready(Ok(M::finish(response, this.pass, this.reply)))
            }
            Poll::Ready(Err(error)) => Poll::Ready(self.end(Ending::Failed(error))),
            Poll::Pending => self.poll_deadline(cx),
        }
    }
}

impl<S, Req, P, M, D> ResponseFuture<S, Req, P, M, D>
where
    S: Service<Req>,
    P: Pass,
    M: Mode<Req, S::Response, S::Error, P>,
    D: Dispatch<S, Req, P>,
{
    /// Starts the call once the detour allows it.
    #[inline(never)]
    fn poll_detour(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Ending<S::Error>>> {
        let mut this = self.project();
        if let Some(detour) = this.detour {
            let admitted = |request: &mut Req, pass| M::enter(request, this.pass.insert(pass));
            let (mut inner, request) = ready!(detour.poll(cx, admitted))?;
            *this.detour = None;
            this.call.set(Some(D::call(&mut inner, request, this.pass.as_ref())));
        }
        Poll::Ready(Ok(()))
    }

    /// Ends a call that is overdue. Only one that has had to wait gets a timer.
    fn poll_deadline(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<M::Response, M::Error>> {
        let this = self.as_mut().project();
        let Some(pass) = this.pass else { return Poll::Pending };
        let Some(deadline) = pass.deadline() else { return Poll::Pending };
        ready!(this.timer.get_or_insert_with(|| Box::pin(sleep_until(deadline))).as_mut().poll(cx));
        let Some(refusal) = pass.on_deadline() else { return Poll::Pending };
        Poll::Ready(self.end(Ending::Refused(refusal.into())))
    }

    #[inline(never)]
    fn end(self: Pin<&mut Self>, ending: Ending<S::Error>) -> Result<M::Response, M::Error> {
        let mut this = self.project();
        *this.detour = None;
        this.call.set(None);
        let mut pass = this.pass.take();
        match ending {
            Ending::Refused(denial) => M::refuse(denial, this.reply),
            Ending::Failed(error) => {
                pass.iter_mut().for_each(Pass::on_error);
                Err(M::error(error))
            }
        }
    }
}

impl<S: Service<Req>, Req, P, M, D: Dispatch<S, Req, P>> fmt::Debug
    for ResponseFuture<S, Req, P, M, D>
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
