//! Ready-made predicates for a layer's `skip`.
//!
//! A caller can shape any request to match one of these. Use each only where something cheap
//! answers the requests that it matches: a CORS layer, or the health service.
//!
//! ```
//! # use tower_admission::skip;
//! let (head, ()) = http::Request::post("/grpc.health.v1.Health/Check").body(())?.into_parts();
//! assert!(skip::grpc_health_check(&head));
//! assert!(!skip::cors_preflight(&head));
//! # Ok::<(), http::Error>(())
//! ```

use http::{Method, header, request::Parts};

/// Matches a browser's CORS preflight: `OPTIONS` with `Origin` and `Access-Control-Request-Method`.
pub fn cors_preflight(request: &Parts) -> bool {
    request.method == Method::OPTIONS
        && request.headers.contains_key(header::ORIGIN)
        && request.headers.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
}

/// Matches the methods of the standard gRPC health service, `grpc.health.v1.Health`.
pub fn grpc_health_check(request: &Parts) -> bool {
    request.method == Method::POST
        && matches!(
            request.uri.path().strip_prefix("/grpc.health.v1.Health/"),
            Some("Check" | "List" | "Watch")
        )
}
