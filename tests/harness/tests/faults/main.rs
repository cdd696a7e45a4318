//! Each fault really happens. Otherwise the tests that inject it would pass for nothing.

mod cluster;
mod proxy;
mod sentinel;
mod server;
