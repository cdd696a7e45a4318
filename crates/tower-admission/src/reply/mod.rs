//! Turns a refusal into a response in the caller's protocol.

pub(crate) mod grpc;
mod problem;

use std::{fmt, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, header};

use crate::{Denial, Refusal};

/// A user's own way to answer a refusal.
pub(crate) type Responder = Arc<dyn Fn(&Refusal) -> Response<Bytes> + Send + Sync>;

/// The kind of reply that a request gets if it is refused.
#[derive(Default)]
pub struct Reply(Kind);

#[derive(Default)]
enum Kind {
    #[default]
    Problem,
    Custom(Responder),
    Grpc(grpc::Dialect),
}

impl Reply {
    pub(crate) fn to(request: &HeaderMap, custom: Option<&Responder>) -> Self {
        Self(match (grpc::Dialect::of(request), custom) {
            (Some(dialect), _) => Kind::Grpc(dialect),
            (None, Some(custom)) => Kind::Custom(Arc::clone(custom)),
            (None, None) => Kind::Problem,
        })
    }

    /// Whether a body that is cut short can say why in HTTP trailers.
    pub(crate) fn has_trailers(&self) -> bool {
        matches!(self.0, Kind::Grpc(grpc::Dialect::Native))
    }

    pub(crate) fn render(&self, Denial { refusal, details }: Denial) -> Response<Bytes> {
        let policies = details.as_ref().map_or(&[][..], |details| &details.policies);
        let mut response = match &self.0 {
            Kind::Problem => with_retry_after(problem::response(&refusal, policies), &refusal),
            Kind::Custom(respond) => with_retry_after(respond(&refusal), &refusal),
            Kind::Grpc(dialect) => grpc::response(&refusal, *dialect),
        };
        if let Some(details) = details {
            response.headers_mut().extend(details.headers);
        }
        response.extensions_mut().insert(refusal);
        response
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").finish_non_exhaustive()
    }
}

/// Rounds up, so that a caller who waits exactly this long is not early.
fn with_retry_after(mut response: Response<Bytes>, refusal: &Refusal) -> Response<Bytes> {
    if let Some(wait) = refusal.retry_after() {
        let seconds = wait.as_secs().saturating_add(u64::from(wait.subsec_nanos() > 0));
        response
            .headers_mut()
            .entry(header::RETRY_AFTER)
            .or_insert_with(|| HeaderValue::from(seconds));
    }
    response
}

#[cfg(feature = "axum")]
impl axum_core::response::IntoResponse for Refusal {
    fn into_response(self) -> axum_core::response::Response {
        Reply::default().render(self.into()).map(axum_core::body::Body::from)
    }
}
