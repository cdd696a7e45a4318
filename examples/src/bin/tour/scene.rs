//! What every scene uses to measure and to report.

use std::fmt;
use std::time::Duration;

use anyhow::Context;
use comfy_table::{Table, presets};
use futures_util::future::join_all;
use tower_redis_ratelimit::RateLimiter;

const PATIENCE: Duration = Duration::from_secs(60);

/// A caption and a table of results.
#[derive(Debug)]
pub(crate) struct Scene<const COLUMNS: usize> {
    caption: String,
    table: Table,
}

impl<const COLUMNS: usize> Scene<COLUMNS> {
    pub(crate) fn new(title: &str, setup: &str, header: [&str; COLUMNS]) -> Self {
        let mut table = Table::new();
        table.load_style(presets::ASCII_MARKDOWN).set_header(header);
        Self { caption: format!("{title}\n{setup}"), table }
    }

    pub(crate) fn row(&mut self, cells: [&dyn fmt::Display; COLUMNS]) {
        self.table.add_row(cells.map(ToString::to_string));
    }
}

impl<const COLUMNS: usize> fmt::Display for Scene<COLUMNS> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n## {}\n\n{}", self.caption, self.table)
    }
}

pub(crate) fn millis(time: Duration) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1e3)
}

/// Sends `requests` at once, to the instances in turn, and counts those that pass.
pub(crate) async fn admitted(instances: &[RateLimiter], key: &str, requests: usize) -> usize {
    let checks = instances.iter().cycle().take(requests).map(|limiter| limiter.check(key));
    join_all(checks).await.iter().flatten().count()
}

pub(crate) async fn wait_until<F: Future<Output = bool>>(
    what: &str,
    condition: impl Fn() -> F,
) -> anyhow::Result<()> {
    let polling = async move {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let waited = tokio::time::timeout(PATIENCE, polling).await;
    waited.with_context(|| format!("waited in vain until {what}"))
}
