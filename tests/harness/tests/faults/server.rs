use std::collections::HashSet;
use std::net::TcpStream;
use std::process::Command;
use std::thread;
use std::time::Duration;

use harness::{Redis, TlsRedis, eventually_within};
use tokio::signal::unix::{SignalKind, signal};

use crate::increment_unanswered;

fn listens(port: u16) -> bool {
    TcpStream::connect(("127.0.0.1", port)).is_ok()
}

#[test]
fn a_killed_server_comes_back_empty_on_its_port() {
    let redis = Redis::start();
    redis.run::<()>(&["SET", "k", "v"]);
    redis.run::<()>(&["SAVE"]);
    redis.kill();
    assert!(!listens(redis.port()));
    redis.restart();
    assert_eq!(redis.run::<u64>(&["DBSIZE"]), 0);
}

#[test]
fn a_dropped_server_is_gone_even_if_frozen() {
    let redis = Redis::start();
    let pid = redis.info("process_id").unwrap().parse().unwrap();
    let pid = rustix::process::Pid::from_raw(pid).unwrap();
    redis.freeze();
    drop(redis);
    assert!(rustix::process::test_kill_process(pid).is_err());
}

#[test]
fn a_frozen_server_answers_only_when_thawed() {
    let redis = Redis::start();
    let mut connection = redis.connection();
    redis.freeze();
    redis.freeze();
    increment_unanswered(&mut connection);
    redis.thaw();
    assert_eq!(redis.run::<u64>(&["GET", "n"]), 1);
}

#[tokio::test]
async fn a_command_is_not_interrupted_by_a_signal() {
    let redis = Redis::start();
    // Tests that start processes with tokio have this handler, and a child's exit is signalled to
    // the thread that started it.
    let _handler = signal(SignalKind::child()).unwrap();
    let mut child = Command::new("sleep").arg("0.1").spawn().unwrap();
    let reply = redis.try_run::<Option<String>>(&["BLPOP", "empty", "0.5"]);
    child.wait().unwrap();
    assert_eq!(reply, Ok(None));
}

#[test]
fn servers_started_at_once_are_distinct() {
    let starting: Vec<_> = (0..16).map(|_| thread::spawn(Redis::start)).collect();
    let servers: Vec<_> = starting.into_iter().map(|thread| thread.join().unwrap()).collect();
    let ids: HashSet<_> = servers.iter().map(|redis| redis.info("run_id").unwrap()).collect();
    assert_eq!(ids.len(), 16);
}

#[test]
fn commands_work_when_the_default_user_is_locked_out() {
    let redis = Redis::start_with(&["--requirepass", "sesame"]);
    let mut stranger = redis::Client::open(redis.url()).unwrap();
    assert!(redis::cmd("PING").exec(&mut stranger).is_err());
    assert_eq!(redis.run::<String>(&["PING"]), "PONG");
}

#[test]
fn calls_are_counted() {
    let redis = Redis::start();
    assert_eq!(redis.script_calls(), 0);
    redis.run::<()>(&["EVAL", "redis.call('INCR', KEYS[1]) redis.call('INCR', KEYS[1])", "1", "n"]);
    assert_eq!((redis.script_calls(), redis.calls("INCR")), (1, 2));
}

#[test]
#[should_panic(expected = "no-such-setting")]
fn a_bad_argument_shows_the_servers_complaint() {
    Redis::start_with(&["--no-such-setting", "1"]);
}

#[test]
fn the_tls_port_refuses_plain_text() {
    let redis = TlsRedis::start();
    assert!(listens(redis.port()));
    let mut plain = redis::Client::open(("127.0.0.1", redis.port())).unwrap();
    assert!(redis::cmd("PING").exec(&mut plain).is_err());
    assert_eq!(redis.server().run::<String>(&["PING"]), "PONG");
}

#[tokio::test]
#[should_panic(expected = "in vain until pigs fly")]
async fn a_condition_that_never_holds_fails_the_test() {
    eventually_within(Duration::from_millis(20), "pigs fly", async || false).await;
}
