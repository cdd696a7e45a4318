//! Starts `shop` processes and reads their metrics, for the tests and for the soak.

// Each of the two programs uses a part.
#![allow(dead_code)]

mod metrics;
mod shop;

pub(crate) use self::{metrics::Metrics, shop::Shop};

/// A client that goes straight to loopback, whatever proxy the environment names.
pub(crate) fn client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().expect("build a client")
}
