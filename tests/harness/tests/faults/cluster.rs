use harness::Cluster;

#[test]
fn a_slot_migrates_with_its_keys() {
    let cluster = Cluster::start();
    assert_eq!(cluster.primaries().len(), 3);
    let source = cluster.primary_of("k");
    source.run::<()>(&["MSET", "k", "1", "{k}2", "2"]);

    let migration = cluster.begin_migration("k");
    assert_eq!(source.run::<u64>(&["GET", "k"]), 1);
    migration.move_keys();
    assert_eq!(source.try_run::<()>(&["GET", "k"]).unwrap_err().code(), Some("ASK"));

    let target = migration.finish();
    assert_eq!(source.try_run::<()>(&["GET", "k"]).unwrap_err().code(), Some("MOVED"));
    assert_eq!(cluster.primary_of("k").port(), target.port());
    assert_eq!(target.run::<(u64, u64)>(&["MGET", "k", "{k}2"]), (1, 2));

    assert_eq!(cluster.migrate("k").run::<u64>(&["GET", "k"]), 1);
}

#[test]
fn a_replica_held_behind_is_promoted_without_the_later_writes() {
    let cluster = Cluster::start_with_replicas();
    let primary = cluster.primary_of("k");
    primary.run::<()>(&["SET", "k", "before"]);
    cluster.hold_replica_behind(primary);
    primary.run::<()>(&["SET", "k", "after"]);
    // A replica tries to reconnect every second.
    std::thread::sleep(std::time::Duration::from_millis(1500));

    let promoted = cluster.kill_primary(primary);
    assert_eq!(cluster.primary_of("k").port(), promoted.port());
    assert_eq!(promoted.run::<String>(&["GET", "k"]), "before");
}
