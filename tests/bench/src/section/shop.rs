//! The reference service under wrk: a limited route against a free one.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use harness::{Port, Redis};
use tempfile::TempDir;
use ureq::{Agent, Body, http::Response};

use crate::contender::Contender::{self, Exact, Leased, MultiKey};
use crate::contender::{DEFAULT, Limit, ours};
use crate::options::Options;
use crate::race::{Race, Sample};
use crate::redis_cost::RedisCost;
use crate::report::{Goal::AtLeast, targets};
use crate::trial::{MANY_CALLERS, MANY_KEYS};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/section/shop.lua");
const STARTUP: Duration = Duration::from_secs(30);

pub fn run(options: &Options, program: &Path) -> Result<()> {
    let cases = [
        ("one key", Exact(DEFAULT), 1, 0.75),
        ("10,000 keys", Exact(DEFAULT), MANY_KEYS, 0.5),
        ("10,000 keys, multi-key calls", MultiKey(DEFAULT), MANY_KEYS, 0.5),
        ("one key, leased", Leased(DEFAULT), 1, 0.85),
    ];
    let seconds = options.duration().as_secs_f64().ceil() as u64;
    for (name, contender, keys, share) in cases.into_iter().filter(|case| options.wants(case.1)) {
        let shop = Shop::start(program, contender)?;
        shop.load("/profile", keys, 1)?;

        let title = format!("`shop` under wrk: {name}; 256 connections, rounds of {seconds} s");
        let routes = ["/profile", "/health"].map(|route| (route.to_owned(), route));
        let race = Race::between(options, &title, &routes, |route| {
            shop.load(route, keys, seconds).expect("wrk measures")
        });
        shop.audit()?;
        targets([(
            "Speed of /profile ÷ /health",
            race.ratio("/profile", "/health"),
            AtLeast(share),
        )]);
    }
    Ok(())
}

/// A `shop` process and its Redis, killed when dropped.
struct Shop {
    process: Child,
    port: Port,
    redis: Redis,
    directory: TempDir,
}

impl Shop {
    fn start(program: &Path, contender: Contender) -> Result<Self> {
        let (port, redis, directory) = (Port::reserve(), Redis::start(), TempDir::new()?);
        fs::write(directory.path().join("shop.toml"), config(contender))?;
        let process = Command::new(program)
            .current_dir(&directory)
            .args(["--listen", &format!("127.0.0.1:{}", port.number())])
            .args(["--redis", &redis.url(), "--config", "shop.toml"])
            .stderr(fs::File::create(directory.path().join("log"))?)
            .spawn()?;
        let mut shop = Self { process, port, redis, directory };

        let start = Instant::now();
        while shop.get("/health").is_err() {
            let may_start = shop.process.try_wait()?.is_none() && start.elapsed() < STARTUP;
            let log = fs::read_to_string(shop.directory.path().join("log"))?;
            ensure!(may_start, "shop did not start:\n{log}");
            sleep(Duration::from_millis(10));
        }
        Ok(shop)
    }

    /// Both routes get the same script, so that wrk's own share of the CPU is the same.
    fn load(&self, route: &str, keys: usize, seconds: u64) -> Result<Sample> {
        let mut wrk = Command::new("wrk");
        wrk.args([
            "--threads",
            "1",
            "--connections",
            &MANY_CALLERS.to_string(),
            "--script",
            SCRIPT,
        ])
        .args(["--duration", &seconds.to_string(), "--timeout", "60", &self.url(route)])
        .args(["--", &keys.to_string()])
        .stderr(Stdio::inherit());
        let (output, redis) = RedisCost::of(Some(&self.redis), || wrk.output());
        let output = String::from_utf8(output.context("cannot run wrk: put it on PATH")?.stdout)?;

        let last_line = output.lines().last().unwrap_or_default();
        let numbers: Vec<u64> = last_line.split(' ').map_while(|it| it.parse().ok()).collect();
        let [0, calls @ (1..), elapsed, p50, p99] = numbers[..] else {
            anyhow::bail!("not every request succeeded:\n{output}");
        };
        let [elapsed, p50, p99] = [elapsed, p50, p99].map(Duration::from_micros);
        Ok(Sample { calls, elapsed, p50: Some(p50), p99: Some(p99), redis })
    }

    /// Fails unless responses carry the headers, and the failure policy has decided nothing.
    fn audit(&self) -> Result<()> {
        let profile = self.get("/profile")?;
        for header in ["ratelimit", "x-ratelimit-remaining"] {
            ensure!(profile.headers().contains_key(header), "/profile has no {header} header");
        }
        let metrics = self.get("/metrics")?.into_body().read_to_string()?;
        let counted = |label| metrics.lines().any(|it| it.contains(label) && !it.ends_with(" 0"));
        ensure!(counted(r#"source="store""#), "no decision was counted:\n{metrics}");
        ensure!(!counted(r#"source="policy""#), "the failure policy decided:\n{metrics}");
        Ok(())
    }

    fn get(&self, route: &str) -> Result<Response<Body>> {
        let agent: Agent = Agent::config_builder().proxy(None).build().into();
        Ok(agent.get(self.url(route)).header("x-api-key", "user-1").call()?)
    }

    fn url(&self, route: &str) -> String {
        format!("http://127.0.0.1:{}{route}", self.port.number())
    }
}

impl Drop for Shop {
    fn drop(&mut self) {
        // It fails only if the process has ended already.
        drop(self.process.kill().and_then(|()| self.process.wait()));
    }
}

fn config(contender: Contender) -> String {
    let Limit { requests, window } = Limit::NEVER_REACHED;
    let multi_key = matches!(contender, MultiKey(_));
    let lease = match contender {
        Leased(_) => format!("lease = '{}ms'", ours::LEASE.as_millis()),
        _ => String::new(),
    };
    format!(
        "[store]
        timeout = '60s'
        multi_key_calls = {multi_key}

        [[limit]]
        name = 'client'
        key = 'header:x-api-key'
        quotas = ['{requests}/{}s']
        {lease}",
        window.as_secs()
    )
}
