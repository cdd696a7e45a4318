//! The gRPC service that the examples share.

mod invoices;

pub use invoices::SlowInvoices;

/// The code generated from `proto/shop.proto`.
#[allow(missing_docs)]
pub mod proto {
    tonic::include_proto!("shop");

    /// The compiled schema, for reflection.
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("shop");
}
