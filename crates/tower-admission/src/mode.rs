//! The reply modes: what a layer makes of a refusal, a response and an error.

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;

use crate::{BoxError, Denial, Pass, ResponseBody, reply::Reply};

/// The default reply mode, for HTTP and gRPC: a refusal is a response, and the inner service's
/// error type is kept.
#[derive(Debug)]
pub enum Respond {}

/// The reply mode in which a refusal is an error: a boxed [`Refusal`](crate::Refusal), which
/// `downcast_ref` tells from the inner service's errors.
#[derive(Debug)]
pub enum Fail {}

/// [`Fail`] for requests and responses of which nothing is known.
#[derive(Debug)]
pub enum FailOpaque {}

/// The steps of a call that differ between the modes.
pub trait Mode<Req, Res, E, P> {
    /// The layer's response.
    type Response;
    /// The layer's error.
    type Error;

    /// Shows an admitted request to its pass.
    fn enter(request: &mut Req, pass: &mut P);
    /// Answers a refused request.
    fn refuse(denial: Denial, reply: &Reply) -> Result<Self::Response, Self::Error>;
    /// Passes the inner service's response on, and takes the pass.
    fn finish(response: Res, pass: &mut Option<P>, reply: &Reply) -> Self::Response;
    /// Passes the inner service's error on.
    fn error(error: E) -> Self::Error;
}

impl<In, Out, E, P> Mode<Request<In>, Response<Out>, E, P> for Respond
where
    Out: Body<Data = Bytes> + Send + 'static,
    P: Pass,
{
    type Response = Response<ResponseBody<Out, P>>;
    type Error = E;

    #[inline]
    fn enter(request: &mut Request<In>, pass: &mut P) {
        pass.on_request(request.extensions_mut());
        pass.on_request_headers(request.headers_mut());
    }

    fn refuse(denial: Denial, reply: &Reply) -> Result<Self::Response, E> {
        Ok(reply.render(denial).map(ResponseBody::refusal))
    }

    #[inline]
    fn finish(response: Response<Out>, pass: &mut Option<P>, reply: &Reply) -> Self::Response {
        cover(response, pass, reply.has_trailers())
    }

    fn error(error: E) -> E {
        error
    }
}

impl<In, Out, E, P> Mode<Request<In>, Response<Out>, E, P> for Fail
where
    Out: Body<Data = Bytes> + Send + 'static,
    E: Into<BoxError>,
    P: Pass,
{
    type Response = Response<ResponseBody<Out, P>>;
    type Error = BoxError;

    #[inline]
    fn enter(request: &mut Request<In>, pass: &mut P) {
        pass.on_request(request.extensions_mut());
        pass.on_request_headers(request.headers_mut());
    }

    fn refuse(denial: Denial, _reply: &Reply) -> Result<Self::Response, BoxError> {
        Err(denial.refusal.into())
    }

    #[inline]
    fn finish(response: Response<Out>, pass: &mut Option<P>, _reply: &Reply) -> Self::Response {
        cover(response, pass, false)
    }

    fn error(error: E) -> BoxError {
        error.into()
    }
}

impl<Req, Res, E: Into<BoxError>, P> Mode<Req, Res, E, P> for FailOpaque {
    type Response = Res;
    type Error = BoxError;

    fn enter(_request: &mut Req, _pass: &mut P) {}

    fn refuse(denial: Denial, _reply: &Reply) -> Result<Res, BoxError> {
        Err(denial.refusal.into())
    }

    #[inline]
    fn finish(response: Res, pass: &mut Option<P>, _reply: &Reply) -> Res {
        *pass = None;
        response
    }

    fn error(error: E) -> BoxError {
        error.into()
    }
}

/// Shows the head to the pass, and moves the pass into the body if there is more to cover.
#[inline]
fn cover<B, P>(
    response: Response<B>,
    pass: &mut Option<P>,
    trailers: bool,
) -> Response<ResponseBody<B, P>>
where
    B: Body + Send + 'static,
    P: Pass,
{
    let (mut head, body) = response.into_parts();
    if let Some(pass) = pass {
        pass.on_response(&mut head);
    }
    let pass = pass.take().filter(|pass| pass.covers_body() && !body.is_end_stream());
    Response::from_parts(head, ResponseBody::new(body, pass, trailers))
}
