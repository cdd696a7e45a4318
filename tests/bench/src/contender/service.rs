//! Calls to a tower service.

use std::future::poll_fn;
use std::hint::black_box;

use axum::http::Response;
use tower::Service;

use crate::caller::{Decide, Instance};

/// Calls `service` with what `request` makes of a key's number.
pub(super) fn calling<S, R>(
    service: S,
    request: impl Fn(usize) -> R + Clone + Send + 'static,
) -> Instance
where
    S: Service<R, Future: Send, Response: Reply> + Clone + Send + 'static,
{
    Instance::new(Call { service, request })
}

pub(super) trait Reply {
    fn was_admitted(&self) -> bool;
}

impl<B> Reply for Response<B> {
    fn was_admitted(&self) -> bool {
        self.status().is_success()
    }
}

impl Reply for usize {
    fn was_admitted(&self) -> bool {
        true
    }
}

#[derive(Clone)]
struct Call<S, F> {
    service: S,
    request: F,
}

impl<S, F, R> Decide for Call<S, F>
where
    S: Service<R, Future: Send, Response: Reply> + Send + 'static,
    F: Fn(usize) -> R + Send + 'static,
{
    async fn decide(&mut self, key: usize) -> bool {
        if poll_fn(|cx| self.service.poll_ready(cx)).await.is_err() {
            return false;
        }
        let response = self.service.call((self.request)(key));
        black_box(&response.await).as_ref().is_ok_and(Reply::was_admitted)
    }
}
