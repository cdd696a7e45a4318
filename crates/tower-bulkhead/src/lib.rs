#![doc = include_str!("../README.md")]

mod bulkhead;
mod claim;
mod config;
mod layer;
// The unit tests run on loom's primitives, which the sampler's thread could not use.
#[cfg(all(feature = "metrics", not(test)))]
mod metrics;
mod permit;
mod permits;
mod snapshot;
mod stats;
mod threads;

pub use tower_admission::{Fail, Reason, Refusal, Respond, skip};
pub use tower_request_key::{self as key, Key};

pub use self::{
    bulkhead::Bulkhead,
    claim::Claim,
    config::{BulkheadBuilder, BulkheadSettings, Compartment, ConfigError},
    layer::{BulkheadLayer, BulkheadService, ThreadPoolLayer, ThreadPoolService},
    permit::Permit,
    snapshot::{BulkheadSnapshot, CompartmentSnapshot},
};
