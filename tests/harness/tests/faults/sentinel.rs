use harness::Sentinel;

#[test]
fn a_replica_held_behind_is_promoted_without_the_later_writes() {
    let servers = Sentinel::start();
    servers.primary().run::<()>(&["SET", "k", "before"]);
    servers.hold_replica_behind();
    servers.primary().run::<()>(&["SET", "k", "after"]);
    // Long enough for the sentinels to think the replica down.
    std::thread::sleep(std::time::Duration::from_millis(2500));

    let promoted = servers.kill_primary();
    assert_eq!(servers.primary().port(), promoted.port());
    assert_eq!(promoted.run::<String>(&["GETSET", "k", "writable"]), "before");
}

#[test]
fn a_requested_failover_leaves_the_old_primary_running() {
    let servers = Sentinel::start();
    let old = servers.primary();
    old.run::<()>(&["SET", "k", "kept"]);

    let promoted = servers.failover();
    assert_eq!(servers.replica().port(), old.port());
    assert_eq!(promoted.run::<String>(&["GETSET", "k", "writable"]), "kept");
    assert_eq!(old.run::<String>(&["PING"]), "PONG");
}
