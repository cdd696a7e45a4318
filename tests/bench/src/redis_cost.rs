//! What work costs Redis, by its own statistics.

use harness::Redis;

#[derive(Clone, Copy)]
pub struct RedisCost {
    /// The whole process, so with reading and writing sockets.
    pub cpu_seconds: f64,
    pub script_calls: f64,
    pub script_seconds: f64,
}

impl RedisCost {
    /// Runs `work`, and measures what it cost `redis`.
    pub fn of<T>(redis: Option<&Redis>, work: impl FnOnce() -> T) -> (T, Option<Self>) {
        let before = redis.map(Self::so_far);
        let output = work();
        let cost = redis.map(Self::so_far).zip(before).map(|(after, before)| Self {
            cpu_seconds: after.cpu_seconds - before.cpu_seconds,
            script_calls: after.script_calls - before.script_calls,
            script_seconds: after.script_seconds - before.script_seconds,
        });
        (output, cost)
    }

    fn so_far(redis: &Redis) -> Self {
        let info: redis::InfoDict = redis.run(&["INFO", "cpu", "commandstats"]);
        let cpu = |field| info.get::<f64>(field).expect("INFO has CPU times");
        let scripts = |prefix: &str| -> f64 {
            let stat = |command| {
                let stats: String = info.get(command)?;
                stats.split(',').find_map(|stat| stat.strip_prefix(prefix)?.parse::<f64>().ok())
            };
            ["cmdstat_eval", "cmdstat_evalsha"].into_iter().filter_map(stat).sum()
        };
        Self {
            cpu_seconds: cpu("used_cpu_sys") + cpu("used_cpu_user"),
            script_calls: scripts("calls="),
            script_seconds: scripts("usec=") / 1e6,
        }
    }
}

/// Empties `redis`, and returns the bytes that this freed for each of `keys` keys. Unlike MEMORY
/// USAGE, that includes their share of its tables.
pub fn take_bytes_per_key(redis: &Redis, keys: usize) -> f64 {
    assert!(redis.run::<usize>(&["DBSIZE"]) >= keys, "some records have expired");
    // One connection, whose buffers have grown before the first reading.
    let mut connection = redis.connection();
    let mut used_after = |command: &[&str]| -> f64 {
        redis::Cmd::new().arg(command).exec(&mut connection).expect("Redis answers");
        let info: redis::InfoDict =
            redis::cmd("INFO").arg("memory").query(&mut connection).expect("Redis answers");
        info.get("used_memory").expect("INFO has used_memory")
    };
    // A command's first use would allocate a histogram.
    used_after(&["CONFIG", "SET", "latency-tracking", "no"]);
    (used_after(&["PING"]) - used_after(&["FLUSHALL", "SYNC"])) / keys as f64
}
