//! A tool for whoever is on call: peek at a key, reset it, block it or unblock it, fleet-wide.
//!
//! ```text
//! cargo run --example on_call -- --limiter api --quotas 100/min peek ip:203.0.113.7
//! cargo run --example on_call -- --limiter api --quotas 100/min block text:acme 15min
//! ```

use std::fmt::Write;
use std::time::Duration;

use clap::{Parser, Subcommand};
use humantime::format_duration;
use tower_redis_ratelimit::{Algorithm, Key, Quotas, RateLimiter, RedisStore, Standing};

/// Looks at a key or changes it, for every instance.
///
/// Give the prefix, limiter and algorithm that the service uses: they name the key's record.
#[derive(Parser)]
pub(crate) struct Args {
    #[arg(long, default_value = "redis://127.0.0.1")]
    redis: String,
    #[arg(long, default_value = "rl")]
    prefix: String,
    /// The limiter's name
    #[arg(long)]
    limiter: String,
    #[arg(long, default_value = "sliding-window")]
    algorithm: Algorithm,
    /// The key's quotas, such as "10/s, 1000/h"
    #[arg(long)]
    quotas: Quotas,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Shows the key's usage
    Peek(Target),
    /// Forgets the key's usage, and lifts its block
    Reset(Target),
    /// Refuses the key for a time, such as "15min"
    Block {
        #[command(flatten)]
        target: Target,
        time: humantime::Duration,
    },
    /// Lifts the key's block, and keeps its usage
    Unblock(Target),
}

#[derive(clap::Args)]
struct Target {
    /// The key as the service prints it, such as "ip:203.0.113.7" or "text:acme"
    // Left to itself, clap would use `From<String>`, which takes all of that for plain text.
    #[arg(value_parser = str::parse::<Key>)]
    key: Key,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<String> {
    // A person can wait longer than a request.
    let store =
        RedisStore::builder(args.redis).prefix(args.prefix).timeout(Duration::from_secs(10));
    let limiter = RateLimiter::builder(args.limiter).algorithm(args.algorithm).quotas(args.quotas);
    let limiter = limiter.build(store.build()?)?;
    describe(&match args.command {
        Command::Peek(Target { key }) => limiter.peek(key).await?,
        Command::Reset(Target { key }) => limiter.reset(key).await?,
        Command::Block { target, time } => limiter.block(target.key, time.into()).await?,
        Command::Unblock(Target { key }) => limiter.unblock(key).await?,
    })
}

fn describe(standing: &Standing) -> anyhow::Result<String> {
    let mut text = String::new();
    for usage in standing.usage() {
        writeln!(text, "{}: {} used, {} left", usage.quota(), usage.used(), usage.remaining())?;
    }
    if let Some(time) = standing.blocked_for() {
        let seconds = Duration::from_secs(time.as_secs_f64().ceil() as u64);
        writeln!(text, "blocked for {}", format_duration(seconds))?;
    }
    Ok(text)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    print!("{}", run(Args::parse()).await?);
    Ok(())
}
