//! SIGHUP applies what can change, and says what cannot.

use crate::kit::*;

#[test]
fn a_reload_adds_namespaces_and_queues_and_moves_bounds_and_limits() {
    let daemon = Daemon::with_config("[namespaces.default.queues.jobs]\nmax_items = 1000");
    let client = daemon.client();
    let jobs = client.queue("jobs").unwrap();
    // These leave it with credit that the new bound does not allow.
    (0..3).for_each(|_| jobs.put(b"kept").unwrap());
    daemon.reload(
        "[namespaces.default]\nper_client.max_bytes = '1MiB'\nqueues.jobs.max_items = 4\n\
         queues.more = {}\n[namespaces.extra]\narena_size = '1MiB'",
    );
    jobs.try_put(b"last").unwrap();
    fails(Full, jobs.try_put(b"over"));
    assert_eq!(&*jobs.get().unwrap(), b"kept");
    client.existing_queue("more").unwrap();
    fails(Limit, client.create_object(2 * MIB));
    assert_eq!(daemon.join("extra").unwrap().budget(), MIB as u64);

    daemon.reload("");
    client.create_object(2 * MIB).unwrap();
    assert_eq!(jobs.len().unwrap(), 3);
}

#[test]
fn a_reload_says_what_cannot_change() {
    let config = "[namespaces.old]\n[namespaces.default]\narena_size = '1MiB'\nqueues.jobs = {}";
    let daemon = Daemon::with_config(config);
    let log = daemon.reload(
        "log_format = 'json'\n[namespaces.default]\narena_size = '8TiB'\n\
         queues.jobs.order = 'priority'\nqueues.more = {}",
    );
    mentions(log, &["log_format cannot", "allows only", "order cannot", "\"old\" cannot go"]);
    assert_eq!(daemon.client().budget(), MIB as u64);
    daemon.client().existing_queue("more").unwrap();
}

#[test]
fn a_reload_raises_and_lowers_the_budget_under_a_client() {
    let config =
        |size| format!("max_arena_size = '64MiB'\n[namespaces.default]\narena_size = '{size}MiB'");
    let daemon = Daemon::with_config(&config(2));
    let client = daemon.client();
    let queue = client.queue("q").unwrap();
    queue.put([1; 100 * KIB]).unwrap();
    let view = queue.get().unwrap();
    fails(TooLarge, queue.put(vec![2; 40 * MIB]));
    daemon.reload(&config(64));
    queue.put(vec![2; 40 * MIB]).unwrap();
    assert!(*queue.get().unwrap() == vec![2; 40 * MIB] && client.budget() == 64 * MIB as u64);

    (0..30).for_each(|number| queue.put(vec![number; MIB]).unwrap());
    mentions(daemon.reload(&config(65)), &["keeps its budget of 64.0 MiB", "room for 64.0 MiB"]);
    let large = client.queue("large").unwrap();
    large.put(vec![3; 9 * MIB]).unwrap();
    mentions(daemon.reload(&config(8)), &["keeps its budget", "9.0 MiB could not be read"]);
    large.purge().unwrap();
    // If another test has forked meanwhile, its child holds the payload for a moment.
    wait_until("it is freed", || client.status().unwrap().arena.live_bytes < 31 * MIB as u64);
    daemon.reload(&config(8));
    wait_until("it has shrunk", || client.status().unwrap().arena.resident_bytes <= 9 * MIB as u64);
    fails(TooLarge, queue.put(vec![2; 40 * MIB]));
    (0..30).for_each(|number| assert!(*queue.get().unwrap() == vec![number; MIB]));
    assert_eq!(*view, [1; 100 * KIB]);
}

#[test]
fn a_declared_queue_can_be_paused_but_has_its_settings_from_the_config() {
    let config = "[namespaces.default.queues.jobs]\nmax_items = 9";
    let daemon = Daemon::with_config(config);
    let jobs = daemon.client().queue("jobs").unwrap();
    mentions(fails(Conflict, jobs.update(&Settings::new().max_items(1))), &["config"]);
    jobs.pause().unwrap();
    daemon.reload(config);
    assert!(jobs.info().unwrap().paused);
}

#[test]
fn the_socket_stays_where_it_is() {
    let daemon = Daemon::launch(|socket| {
        let mut command = clean(BROKERD);
        command.args(&arguments(socket, "socket = 'brokerd.sock'")[..2]);
        command
    });
    daemon.await_log("listening");
    mentions(daemon.reload("socket = 'other.sock'"), &["socket cannot change"]);
    daemon.client().status().unwrap();
    assert!(!daemon.directory().join("other.sock").exists());
}

#[test]
fn a_bad_file_leaves_the_old_config_running() {
    let daemon = Daemon::with_config("[namespaces.default]\nper_client.max_bytes = '1MiB'");
    let client = daemon.client();
    let log = daemon.reload("[namespaces.default.queues.new]\n[namespaces.default]\nuserz = []");
    mentions(log, &["keeping the old config", "line 3", "\"users\""]);
    fails(NotFound, client.existing_queue("new"));
    fails(Limit, client.create_object(2 * MIB));
}

#[test]
fn a_daemon_with_no_file_survives_sighup() {
    let daemon = Daemon::start();
    mentions(daemon.reload(""), &["no file to reload"]);
    daemon.client().status().unwrap();
}

#[test]
fn those_who_lose_access_are_dropped_and_their_claims_retried() {
    if lacks_root() {
        return;
    }
    let daemon =
        Daemon::with_config(&format!("[namespaces.default]\nusers = [{ALICE}, {BOB}, {CAROL}]"));
    let [removed, demoted, kept] = [ALICE, BOB, CAROL]
        .map(|uid| daemon.join_as(uid, &[], "default").unwrap().queue("jobs").unwrap());
    kept.put(b"job").unwrap();
    let _claim = removed.claim().unwrap();

    daemon.reload(&format!("[namespaces.default]\nusers = [{CAROL}]\nreaders = [{BOB}]"));
    assert_eq!(kept.claim().unwrap().attempt(), 2);
    for dropped in [removed, demoted] {
        mentions(dropped.len().unwrap_err(), &["no longer"]);
    }
    fails(Denied, daemon.join_as(ALICE, &[], "default"));
    fails(Denied, daemon.join_as(BOB, &[], "default").unwrap().create_object(1));

    daemon.reload("[namespaces.other]");
    fails(Denied, daemon.join_as(CAROL, &[], "default"));
    assert_eq!(daemon.client().queue("jobs").unwrap().len().unwrap(), 1);
}
