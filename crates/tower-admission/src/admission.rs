//! A gate with the options that every layer has, and the start of each call.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use tower_service::Service;

use crate::{
    Dispatch, Gate, Pass, Refusal, ResponseFuture, Verdict,
    mode::Mode,
    reply::{Reply, Responder},
};

type Predicate<R> = Arc<dyn Fn(&R) -> bool + Send + Sync>;

/// What a layer and all its services share.
pub struct Admission<G, R> {
    /// Decides on the requests that are not skipped.
    pub gate: G,
    skip: Vec<Predicate<R>>,
    responder: Option<Responder>,
}

impl<G, R> Admission<G, R> {
    /// Skips nothing, and answers refusals in the standard way.
    pub fn new(gate: G) -> Self {
        Self { gate, skip: Vec::new(), responder: None }
    }

    /// Adds a predicate for requests that go round the gate.
    pub fn skip(&mut self, predicate: impl Fn(&R) -> bool + Send + Sync + 'static) {
        self.skip.push(Arc::new(predicate));
    }

    /// Replaces the response to a refused plain HTTP request.
    pub fn respond_with<B: Into<Bytes>>(
        &mut self,
        respond: impl Fn(&Refusal) -> Response<B> + Send + Sync + 'static,
    ) {
        self.responder = Some(Arc::new(move |refusal| respond(refusal).map(Into::into)));
    }
}

impl<G: Gate<R>, R> Admission<G, R> {
    /// Starts a call whose whole request the gate reads.
    #[inline]
    pub fn call<S, M, D>(&self, inner: &mut S, request: R) -> ResponseFuture<S, R, G::Pass, M, D>
    where
        S: Service<R> + Clone,
        M: Mode<R, S::Response, S::Error, G::Pass>,
        D: Dispatch<S, R, G::Pass>,
    {
        match self.admit_unread() {
            Some(pass) => ResponseFuture::admitted(Some(pass), inner, request, Reply::default()),
            None => ResponseFuture::start(self.decide(&request), inner, request, Reply::default()),
        }
    }

    #[inline(always)]
    fn admit_unread(&self) -> Option<G::Pass> {
        if self.skip.is_empty() { self.gate.admit_unread() } else { None }
    }

    #[inline]
    fn decide(&self, request: &R) -> Verdict<G::Pass> {
        if self.skip.iter().any(|skip| skip(request)) {
            Verdict::Skip
        } else {
            self.gate.admit(request)
        }
    }
}

impl<G: Gate<Parts>> Admission<G, Parts> {
    /// Starts an HTTP call, whose head the gate reads.
    #[inline]
    pub fn call_http<S, B, M, D>(
        &self,
        inner: &mut S,
        request: Request<B>,
    ) -> ResponseFuture<S, Request<B>, G::Pass, M, D>
    where
        S: Service<Request<B>> + Clone,
        M: Mode<Request<B>, S::Response, S::Error, G::Pass>,
        D: Dispatch<S, Request<B>, G::Pass>,
    {
        if let Some(pass) = self.admit_unread() {
            return ResponseFuture::admitted(Some(pass), inner, request, Reply::default());
        }
        let (head, body) = request.into_parts();
        let verdict = self.decide(&head);
        // Only a request that may yet be refused pays for a look at its content type.
        let reply = match &verdict {
            Verdict::Skip => Reply::default(),
            Verdict::Admit(pass) if pass.deadline().is_none() => Reply::default(),
            _ => Reply::to(&head.headers, self.responder.as_ref()),
        };
        ResponseFuture::start(verdict, inner, Request::from_parts(head, body), reply)
    }
}

impl<G: Clone, R> Clone for Admission<G, R> {
    fn clone(&self) -> Self {
        Self { gate: self.gate.clone(), skip: self.skip.clone(), responder: self.responder.clone() }
    }
}

impl<G: fmt::Debug, R> fmt::Debug for Admission<G, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.gate.fmt(f)
    }
}
