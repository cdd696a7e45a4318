//! The command line.

use std::path::PathBuf;

use clap::{ArgGroup, Parser};

/// An HTTP and gRPC service behind rate limits and bulkheads.
///
/// Without --redis, --cluster or --sentinel, it counts in its own memory.
// No `Debug`: a URL can hold a password.
#[derive(Parser)]
#[command(name = "shop", group = ArgGroup::new("store").args(["redis", "cluster", "sentinel"]))]
pub(crate) struct Flags {
    /// Where to serve HTTP and gRPC. Port 0 takes a free one, which is logged
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3000")]
    pub(crate) listen: String,

    /// A file like examples/shop.toml, which is the default. It is reloaded when it changes
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,

    /// One Redis server, such as redis://127.0.0.1:6379
    #[arg(long, value_name = "URL")]
    pub(crate) redis: Option<String>,

    /// Some nodes of a Redis Cluster
    #[arg(long, value_name = "URL,URL,…", value_delimiter = ',')]
    pub(crate) cluster: Vec<String>,

    /// Sentinels that know the primary
    #[arg(long, value_name = "URL,URL,…", value_delimiter = ',', requires = "primary")]
    pub(crate) sentinel: Vec<String>,

    /// The Sentinels' name for the primary
    #[arg(long, value_name = "NAME", requires = "sentinel", conflicts_with_all = ["redis", "cluster"])]
    pub(crate) primary: Option<String>,

    /// Check the flags and the file, print the configuration as it was understood, and exit
    #[arg(long)]
    pub(crate) check: bool,
}
