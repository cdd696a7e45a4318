//! The plain HTTP reply: an RFC 9457 problem, of a type from the IETF RateLimit drafts.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Response, header};
use serde_json::Value;

use crate::Refusal;

pub(super) fn response(refusal: &Refusal, policies: &[Arc<str>]) -> Response<Bytes> {
    let (kind, title) = if refusal.reason().is_callers_own() {
        ("quota-exceeded", "Quota exceeded")
    } else {
        ("temporary-reduced-capacity", "Temporarily reduced capacity")
    };
    let status = refusal.http_status();
    let policies: Value = match policies {
        [] => [refusal.name()].into_iter().collect(),
        names => names.iter().map(|name| &**name).collect(),
    };
    // The names are the only text that isn't ours, and `Value` escapes them.
    let body = format!(
        r#"{{"type":"https://iana.org/assignments/http-problem-types#{kind}","title":"{title}","status":{code},"detail":"{reason}","violated-policies":{policies}}}"#,
        code = status.as_str(),
        reason = refusal.reason(),
    );

    let mut response = Response::new(Bytes::from(body));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
    response
}
