use std::future::pending;

use metrics_exporter_prometheus::PrometheusBuilder;

use crate::support::{ms, served, sized, until, waiting};

#[tokio::test(start_paused = true)]
async fn every_number_is_reported_and_no_key_is() {
    // It is built before the recorder is installed.
    let bulkhead = sized(2).max_queued(1).max_hold(ms(10)).build().unwrap();
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let assert_reported = |lines: &[&str]| {
        // A snapshot brings the gauges up to date.
        bulkhead.snapshot();
        let text = recorder.handle().render();
        assert!(lines.iter().all(|line| text.lines().any(|reported| reported == *line)), "{text}");
        assert!(!text.contains("acme"));
    };

    let held = bulkhead.claim().key("acme").weight(2).try_acquire().unwrap();
    let mut queued = waiting(bulkhead.claim());
    bulkhead.try_acquire().unwrap_err();
    assert_reported(&[
        r#"bulkhead_capacity{bulkhead="test"} 2"#,
        r#"bulkhead_permits_in_use{bulkhead="test"} 2"#,
        r#"bulkhead_queue_depth{bulkhead="test"} 1"#,
        r#"bulkhead_decisions_total{bulkhead="test",outcome="full"} 1"#,
        r#"bulkhead_decisions_total{bulkhead="test",outcome="draining"} 0"#,
        r#"bulkhead_anonymous_requests_total{bulkhead="test"} 0"#,
    ]);

    tokio::time::advance(ms(250)).await;
    drop(held);
    drop(served(&mut queued));
    bulkhead.run(pending::<()>()).await.unwrap_err();
    bulkhead.resize(5).unwrap();
    assert_reported(&[
        r#"bulkhead_capacity{bulkhead="test"} 5"#,
        r#"bulkhead_permits_in_use{bulkhead="test"} 0"#,
        r#"bulkhead_queue_depth{bulkhead="test"} 0"#,
        r#"bulkhead_decisions_total{bulkhead="test",outcome="admitted"} 3"#,
        r#"bulkhead_held_too_long_total{bulkhead="test"} 1"#,
        r#"bulkhead_wait_seconds_sum{bulkhead="test"} 0.25"#,
    ]);
}

#[tokio::test]
async fn gauges_follow_the_bulkhead_by_themselves_and_end_with_it() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let reads = |gauge: &str, value: u32| {
        recorder
            .handle()
            .render()
            .contains(&format!("bulkhead_{gauge}{{bulkhead=\"test\"}} {value}\n"))
    };
    let bulkhead = sized(2).build().unwrap();
    let permit = bulkhead.try_acquire().unwrap();
    until(|| reads("permits_in_use", 1)).await;
    drop(permit);
    until(|| reads("permits_in_use", 0) && reads("capacity", 2)).await;
    drop(bulkhead);
    until(|| reads("capacity", 0)).await;
}

#[tokio::test]
async fn every_admission_is_counted_once_without_a_snapshot_and_up_to_the_drop() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let counts = |calls: u32| {
        let line = format!("{{bulkhead=\"test\",outcome=\"admitted\"}} {calls}\n");
        recorder.handle().render().contains(&line)
    };
    let namesakes = [(); 2].map(|()| sized(1).build().unwrap());
    for bulkhead in &namesakes {
        (0..3).for_each(|_| drop(bulkhead.try_acquire().unwrap()));
    }
    until(|| counts(6)).await;
    for bulkhead in namesakes {
        drop(bulkhead.claim().key("acme").try_acquire().unwrap());
    }
    until(|| counts(8)).await;
}
