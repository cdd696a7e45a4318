//! The gRPC reply: a status in trailers, or in a trailers-only response.

use std::sync::LazyLock;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, header};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::{Reason, Refusal};

const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
pub(crate) const PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");
pub(crate) const REASON: HeaderName = HeaderName::from_static("refusal-reason");
pub(crate) const NAME: HeaderName = HeaderName::from_static("refusal-name");

const RESOURCE_EXHAUSTED: u16 = 8;
const UNAVAILABLE: u16 = 14;

/// A space is legal in `grpc-message`, but not at either end of an HTTP/2 header.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%').add(b' ');

/// The values of `refusal-reason`, by [`Reason::ALL`]. Clones share their bytes, and the address of
/// those is how `Refusal::from_status` knows a refusal that never left this process.
pub(crate) static REASONS: LazyLock<[HeaderValue; Reason::ALL.len()]> =
    LazyLock::new(|| Reason::ALL.map(|reason| HeaderValue::from_static(reason.as_str())));

/// The members of the gRPC family, which differ in the content type that their clients expect.
#[derive(Clone, Copy)]
pub(super) enum Dialect {
    Native,
    Web,
    WebText,
}

impl Dialect {
    pub(super) fn of(request: &HeaderMap) -> Option<Self> {
        let content_type = request.get(header::CONTENT_TYPE)?.as_bytes();
        let essence = content_type.split(|byte| matches!(byte, b'+' | b';')).next()?.trim_ascii();
        [Self::Native, Self::Web, Self::WebText]
            .into_iter()
            .find(|dialect| essence.eq_ignore_ascii_case(dialect.content_type().as_bytes()))
    }

    fn content_type(self) -> &'static str {
        match self {
            Self::Native => "application/grpc",
            Self::Web => "application/grpc-web",
            Self::WebText => "application/grpc-web-text",
        }
    }
}

pub(super) fn response(refusal: &Refusal, dialect: Dialect) -> Response<Bytes> {
    let mut response = Response::new(Bytes::new());
    *response.headers_mut() = trailers(refusal);
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static(dialect.content_type()));
    response
}

pub(crate) fn trailers(refusal: &Refusal) -> HeaderMap {
    let mut trailers = metadata(refusal);
    trailers.insert(STATUS, code(refusal).into());
    trailers.extend(escape(&refusal.to_string()).map(|message| (MESSAGE, message)));
    trailers
}

pub(crate) fn code(refusal: &Refusal) -> u16 {
    if refusal.reason().is_callers_own() { RESOURCE_EXHAUSTED } else { UNAVAILABLE }
}

pub(crate) fn metadata(refusal: &Refusal) -> HeaderMap {
    let mut metadata = HeaderMap::with_capacity(6);
    metadata.extend(REASONS.get(refusal.reason() as usize).map(|reason| (REASON, reason.clone())));
    metadata.extend(escape(refusal.name()).map(|name| (NAME, name)));
    metadata.extend(pushback(refusal).map(|millis| (PUSHBACK, millis.into())));
    metadata
}

/// Milliseconds rounded up; -1 for "do not retry"; or nothing, which leaves it to the client.
fn pushback(refusal: &Refusal) -> Option<i32> {
    match (refusal.retry_after(), refusal.reason()) {
        (Some(wait), _) => {
            Some(i32::try_from(wait.as_nanos().div_ceil(1_000_000)).unwrap_or(i32::MAX))
        }
        (None, reason) if reason.is_callers_own() || reason == Reason::HeldTooLong => Some(-1),
        (None, _) => None,
    }
}

fn escape(text: &str) -> Option<HeaderValue> {
    HeaderValue::try_from(utf8_percent_encode(text, ESCAPED).to_string()).ok()
}
