use std::io;

use harness::Redis;

use super::*;

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn health_is_logged_with_its_cause_and_only_when_it_changes() {
    // With only one subscriber, tracing lets other threads decide that nobody wants an event.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    let log = Log::default();
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt().with_writer(move || writer.clone()).finish();
    let _logging = tracing::subscriber::set_default(subscriber);

    let redis = Redis::start();
    let store = connected(RedisStore::builder(redis.url()).name("main")).await;
    redis.run::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    for _ in 0..3 {
        store.verify().await.unwrap_err();
    }
    redis.run::<()>(&["CONFIG", "SET", "maxmemory", "0"]);
    store.verify().await.unwrap();

    let log = String::from_utf8(log.0.lock().clone()).unwrap();
    let [up, down, up_again] = log.lines().collect::<Vec<_>>()[..] else { panic!("{log}") };
    assert!(up.contains("is healthy") && up_again.contains("is healthy"), "{log}");
    assert!(
        ["WARN", "main", "out of memory", "OOM"].iter().all(|word| down.contains(word)),
        "{log}"
    );
}

#[tokio::test]
async fn the_snapshot_counts_calls_and_errors() {
    let redis = Redis::start();
    let store = connected(RedisStore::builder(redis.url())).await;
    assert_eq!((store.snapshot().calls(), store.snapshot().latency()), (0, None));

    redis.run::<()>(&["LPUSH", "rl:list", "x"]);
    add_to_many(&store, 10).await;
    add(&store, "rl:list").await.unwrap_err();
    store.queued().store(7, Ordering::Relaxed);
    let snapshot = store.snapshot();
    assert_eq!((snapshot.calls(), snapshot.errors(), snapshot.queued()), (11, 1, 7));
    assert!(snapshot.health() == Health::Healthy && snapshot.latency().is_some());
}

#[cfg(feature = "metrics")]
mod metrics {
    use std::collections::HashMap;
    use std::sync::atomic::AtomicU64;

    use ::metrics::{
        Counter, Gauge, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder, SharedString,
        Unit,
    };

    use super::*;

    /// One number for each series. That of a histogram is its count.
    #[derive(Default)]
    struct Series(Mutex<HashMap<String, Arc<AtomicU64>>>);

    impl Series {
        fn cell(&self, key: &Key) -> Arc<AtomicU64> {
            let labels = key.labels().map(|label| format!(" {}={}", label.key(), label.value()));
            let name = key.name().to_owned() + &labels.collect::<String>();
            Arc::clone(self.0.lock().entry(name).or_default())
        }

        fn get(&self, name: &str) -> u64 {
            self.0.lock()[&format!("ratelimit_store_{name}")].load(Ordering::Relaxed)
        }
    }

    struct Samples(Arc<AtomicU64>);

    impl HistogramFn for Samples {
        fn record(&self, _: f64) {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
    }

    impl Recorder for Series {
        fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

        fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
            Counter::from_arc(self.cell(key))
        }

        fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
            Gauge::from_arc(self.cell(key))
        }

        fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
            Histogram::from_arc(Arc::new(Samples(self.cell(key))))
        }
    }

    #[tokio::test]
    async fn a_recorder_installed_after_connecting_sees_everything() {
        let redis = Redis::start();
        let store = connected(RedisStore::builder(redis.url())).await;
        let series = Series::default();
        let _recording = ::metrics::set_default_local_recorder(&series);
        let health = || {
            ["healthy", "unavailable", "misconfigured"].map(|state| {
                f64::from_bits(series.get(&format!("health store=redis state={state}")))
            })
        };

        add_to_many(&store, 10).await;
        assert_eq!(health(), [1.0, 0.0, 0.0]);
        assert_eq!(series.get("latency_seconds store=redis"), 2, "one pipeline, sent twice");

        redis.kill();
        becomes(&store, Health::Unavailable).await;
        add(&store, "rl:a").await.unwrap_err();
        assert_eq!(health(), [0.0, 1.0, 0.0]);
        assert_eq!(series.get("calls_total store=redis"), 11);
        assert_eq!(series.get("errors_total store=redis cause=unavailable"), 1);
    }
}
