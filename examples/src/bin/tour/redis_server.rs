//! Servers that the tour starts in order to break them. It never touches any other.

use std::net::TcpListener;
use std::process::Stdio;
use std::{env, fs};

use anyhow::ensure;
use deadpool_redis::redis::{self, FromRedisValue};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::scene::wait_until;

fn program() -> Command {
    let mut command = Command::new(env::var_os("REDIS_SERVER").unwrap_or("redis-server".into()));
    command.stdin(Stdio::null()).stdout(Stdio::null()).kill_on_drop(true);
    command
}

pub(crate) async fn is_installed() -> bool {
    program().arg("--version").status().await.is_ok_and(|status| status.success())
}

/// A process on a free loopback port that saves nothing, and is killed when dropped.
#[derive(Debug)]
pub(crate) struct RedisServer {
    process: Child,
    command: Command,
    port: u16,
    dir: TempDir,
}

impl RedisServer {
    pub(crate) async fn start(config: &str) -> anyhow::Result<Self> {
        Self::spawn(&format!("save \"\"\n{config}"), &[]).await
    }

    pub(crate) async fn start_sentinel(config: &str) -> anyhow::Result<Self> {
        Self::spawn(config, &["--sentinel"]).await
    }

    async fn spawn(config: &str, flags: &[&str]) -> anyhow::Result<Self> {
        let dir = TempDir::new()?;
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let file = dir.path().join("redis.conf");
        fs::write(&file, format!("bind 127.0.0.1\nport {port}\nlogfile log\n{config}\n"))?;
        let mut command = program();
        command.arg(file).args(flags).current_dir(&dir);
        let server = Self { process: command.spawn()?, command, port, dir };
        server.wait_for_start().await?;
        Ok(server)
    }

    /// It reads the log rather than trying the port, which another program could have taken.
    async fn wait_for_start(&self) -> anyhow::Result<()> {
        let log = || fs::read_to_string(self.dir.path().join("log")).unwrap_or_default();
        let says = |lines: &[&str]| lines.iter().any(|line| log().contains(line));
        let ready = || says(&["Ready to accept connections", "+monitor master"]);
        wait_until("redis-server starts", || async { ready() || says(&["aborting"]) }).await?;
        ensure!(ready(), "redis-server did not start:\n{}", log());
        Ok(())
    }

    pub(crate) fn port(&self) -> u16 {
        self.port
    }

    pub(crate) fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub(crate) async fn run<T: FromRedisValue>(&self, words: &[&str]) -> anyhow::Result<T> {
        let config = redis::AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        let client = redis::Client::open(self.url())?;
        let mut connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        Ok(redis::Cmd::new().arg(words).query_async(&mut connection).await?)
    }

    pub(crate) async fn kill(&mut self) -> anyhow::Result<()> {
        Ok(self.process.kill().await?)
    }

    /// Starts a killed server again, empty.
    pub(crate) async fn restart(&mut self) -> anyhow::Result<()> {
        fs::remove_file(self.dir.path().join("log"))?;
        self.process = self.command.spawn()?;
        self.wait_for_start().await
    }
}
