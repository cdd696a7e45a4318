//! Follows the configuration file while running.
//!
//! It reads the path again and again, so it doesn't matter whether the file is written in place,
//! renamed over, or reached through a symlink that is swapped, as in a Kubernetes ConfigMap.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::config::{self, Config};
use crate::limits::Limits;

const INTERVAL: Duration = Duration::from_millis(250);

pub(crate) async fn follow(path: PathBuf, mut running: Config, limits: Arc<Limits>) {
    let mut handled = Ok(running.text().to_owned());
    let mut previous = handled.clone();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let current = read(&path).await;
        // Half a file can be a valid one, so a change counts once it has been read twice.
        if current == previous && current != handled {
            handled = current.clone();
            let text = current.clone().map_err(anyhow::Error::msg);
            match text.and_then(|text| apply(&path, &text, &running, &limits)) {
                Ok(config) => {
                    running = config;
                    tracing::info!("reloaded {}", path.display());
                }
                Err(error) => tracing::error!("keeping the running configuration: {error:#}"),
            }
        }
        previous = current;
    }
}

/// An error is text, so that it can be compared with the last one and logged once.
async fn read(path: &Path) -> Result<String, String> {
    let path = path.to_owned();
    let reading = tokio::task::spawn_blocking(move || config::read(&path));
    reading.await.map_err(|error| error.to_string())?.map_err(|error| format!("{error:#}"))
}

fn apply(path: &Path, text: &str, running: &Config, limits: &Limits) -> anyhow::Result<Config> {
    let config = Config::parse(path.display(), text)?;
    config.can_replace(running)?;
    limits.apply(&config)?;
    Ok(config)
}
