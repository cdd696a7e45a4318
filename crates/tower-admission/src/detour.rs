//! The steps before the call, for a request that could not go straight to the inner service.

use std::task::{Context, Poll, ready};

use tower_service::Service;

use crate::{Denial, Wait};

/// How a call ends without a response from the inner service.
pub(crate) enum Ending<E> {
    Refused(Denial),
    Failed(E),
}

pub(crate) struct Detour<S: Service<Req>, Req, P> {
    /// The gate's decision, while it is awaited.
    wait: Option<Wait<P>>,
    /// What comes after the detour. `None` once it has been handed out.
    next: Option<Next<S, Req>>,
}

/// The call to make, or how it ended instead.
type Next<S, Req> = Result<(S, Req), Ending<<S as Service<Req>>::Error>>;

impl<S: Service<Req>, Req, P> Detour<S, Req, P> {
    /// Waits for the gate if need be, and then for the inner service.
    pub(crate) fn waiting(wait: Option<Wait<P>>, inner: S, request: Req) -> Box<Self> {
        Box::new(Self { wait, next: Some(Ok((inner, request))) })
    }

    pub(crate) fn ended(ending: Ending<S::Error>) -> Box<Self> {
        Box::new(Self { wait: None, next: Some(Err(ending)) })
    }

    /// Gives a service that is ready, with its request. `admitted` gets the pass when that arrives.
    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        admitted: impl FnOnce(&mut Req, P),
    ) -> Poll<Next<S, Req>> {
        if let Some(Ok((inner, request))) = &mut self.next {
            if let Some(wait) = &mut self.wait {
                let decision = ready!(wait.as_mut().poll(cx));
                self.wait = None;
                admitted(request, decision.map_err(Ending::Refused)?);
            }
            ready!(inner.poll_ready(cx)).map_err(Ending::Failed)?;
        }
        self.next.take().map_or(Poll::Pending, Poll::Ready)
    }
}
