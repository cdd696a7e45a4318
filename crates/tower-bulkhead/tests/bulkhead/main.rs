//! The bulkhead through its public API. Its loom tests are the crate's unit tests.

mod allocations;
mod compartments;
mod config;
mod direct;
#[cfg(feature = "tonic")]
mod grpc;
mod http_server;
mod layer;
mod max_hold;
#[cfg(feature = "metrics")]
mod metrics;
mod model;
mod stacks;
mod support;
mod threads;
