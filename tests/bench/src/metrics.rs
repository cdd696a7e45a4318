//! The Prometheus recorder that our side reports to while it is measured.

use std::thread;
use std::time::Duration;

use metrics_exporter_prometheus::PrometheusBuilder;

const BUCKETS_IN_SECONDS: [f64; 8] = [0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0];

/// Installs the recorder, and empties its histograms once a second as a service would.
pub fn install() {
    let builder = PrometheusBuilder::new().set_buckets(&BUCKETS_IN_SECONDS).expect("some buckets");
    let handle = builder.install_recorder().expect("no other recorder");
    thread::spawn(move || {
        loop {
            thread::sleep(Duration::from_secs(1));
            handle.run_upkeep();
        }
    });
}
