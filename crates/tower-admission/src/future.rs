//! The life of one call: admit, ready, call, finish.
//!
//! A call goes as far as it can in `Service::call`. One that is admitted at once by a ready inner
//! service is therefore neither boxed nor given a clone of that service.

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

use crate::{Denial, Dispatch, Inline, Pass, Refusal, Verdict, Wait, mode::Mode, reply::Reply};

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
        // Declared before `pass`, so that the work is dropped before what covers it.
        #[pin]
        step: Step<S, Req, P, D::Future, S::Error>,
        pass: Option<P>,
        timer: Option<Pin<Box<Sleep>>>,
        reply: Reply,
        mode: PhantomData<fn() -> M>,
    }
}

pin_project! {
    #[project = StepProjection]
    #[project_replace = OwnedStep]
    enum Step<S, Req, P, F, E> {
        Admit { wait: Wait<P>, inner: S, request: Req },
        Ready { inner: S, request: Req },
        Call { #[pin] future: F },
        Refused { denial: Denial },
        Failed { error: E },
        Finished,
    }
}

impl<S, Req, P, M, D> ResponseFuture<S, Req, P, M, D>
where
    S: Service<Req> + Clone,
    M: Mode<Req, S::Response, S::Error, P>,
    D: Dispatch<S, Req, P>,
{
    #[inline]
    pub(crate) fn start(
        verdict: Verdict<P>,
        inner: &mut S,
        mut request: Req,
        reply: Reply,
    ) -> Self {
        let pass = match verdict {
            Verdict::Admit(mut pass) => {
                M::enter(&mut request, &mut pass);
                Some(pass)
            }
            Verdict::Skip => None,
            Verdict::Refuse(denial) => return Self::at(Step::Refused { denial }, None, reply),
            Verdict::Wait(wait) => {
                return Self::at(Step::Admit { wait, inner: inner.clone(), request }, None, reply);
            }
        };
        // No waker is at hand here. A service that isn't ready is asked again, with one, at the first poll.
        let step = match inner.poll_ready(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(())) => Step::Call { future: D::call(inner, request, pass.as_ref()) },
            Poll::Ready(Err(error)) => {
                *inner = inner.clone();
                Step::Failed { error }
            }
            // The one that was polled may be in line for capacity, so it goes with the request.
            Poll::Pending => Step::Ready { inner: mem::replace(inner, inner.clone()), request },
        };
        Self::at(step, pass, reply)
    }

    #[inline]
    fn at(step: Step<S, Req, P, D::Future, S::Error>, pass: Option<P>, reply: Reply) -> Self {
        Self { step, pass, timer: None, reply, mode: PhantomData }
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
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            let next = match this.step.as_mut().project() {
                StepProjection::Call { future } => match future.poll(cx) {
                    Poll::Ready(Ok(response)) => {
                        this.step.set(Step::Finished);
                        return Poll::Ready(Ok(M::finish(response, this.pass.take(), this.reply)));
                    }
                    Poll::Ready(Err(error)) => Some(Step::Failed { error }),
                    Poll::Pending => Some(Step::Refused {
                        denial: ready!(overdue(this.pass, this.timer, cx)).into(),
                    }),
                },
                StepProjection::Ready { inner, .. } => match inner.poll_ready(cx) {
                    Poll::Ready(Ok(())) => None,
                    Poll::Ready(Err(error)) => Some(Step::Failed { error }),
                    Poll::Pending => Some(Step::Refused {
                        denial: ready!(overdue(this.pass, this.timer, cx)).into(),
                    }),
                },
                StepProjection::Admit { wait, request, .. } => match ready!(wait.as_mut().poll(cx))
                {
                    Ok(pass) => {
                        M::enter(request, this.pass.insert(pass));
                        None
                    }
                    Err(denial) => Some(Step::Refused { denial }),
                },
                StepProjection::Refused { .. }
                | StepProjection::Failed { .. }
                | StepProjection::Finished => None,
            };
            // Without a jump to an ending, the step is complete and its contents move to the next one.
            let left = this.step.as_mut().project_replace(Step::Finished);
            this.step.set(match (next, left) {
                (Some(ending), _) => ending,
                (None, OwnedStep::Admit { inner, request, .. }) => Step::Ready { inner, request },
                (None, OwnedStep::Ready { mut inner, request }) => {
                    Step::Call { future: D::call(&mut inner, request, this.pass.as_ref()) }
                }
                (None, OwnedStep::Refused { denial }) => {
                    *this.pass = None;
                    return Poll::Ready(M::refuse(denial, this.reply));
                }
                (None, OwnedStep::Failed { error }) => {
                    if let Some(mut pass) = this.pass.take() {
                        pass.on_error();
                    }
                    return Poll::Ready(Err(M::error(error)));
                }
                // Polled after its end, it behaves as a fused future does.
                (None, OwnedStep::Call { .. } | OwnedStep::Finished) => return Poll::Pending,
            });
        }
    }
}

/// Watches the pass's deadline. Only a call that has had to wait gets a timer.
fn overdue<P: Pass>(
    pass: &mut Option<P>,
    timer: &mut Option<Pin<Box<Sleep>>>,
    cx: &mut Context<'_>,
) -> Poll<Refusal> {
    let Some(pass) = pass else { return Poll::Pending };
    let Some(deadline) = pass.deadline() else { return Poll::Pending };
    ready!(timer.get_or_insert_with(|| Box::pin(sleep_until(deadline))).as_mut().poll(cx));
    pass.on_deadline().map_or(Poll::Pending, Poll::Ready)
}

impl<S: Service<Req>, Req, P, M, D: Dispatch<S, Req, P>> fmt::Debug
    for ResponseFuture<S, Req, P, M, D>
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
