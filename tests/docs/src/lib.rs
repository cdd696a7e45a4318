//! The manual, as tests: `build.rs` turns its snippets into doctests, and `markdown` checks the rest.

#[cfg(test)]
mod markdown;

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/pages.rs"));
