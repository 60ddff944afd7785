//! Namespaces keep users apart, by what the kernel says of them.

use std::thread;

use crate::kit::*;

fn two_tenants() -> String {
    format!(
        "[namespaces.apples]\narena_size = '4MiB'\nusers = [{ALICE}]\n\
         [namespaces.apples.queues.secret]\n\
         [namespaces.berries]\narena_size = '8MiB'\ngroups = [{TEAM}]"
    )
}

#[test]
fn namespaces_with_no_size_split_the_default_budget() {
    let config = "[namespaces.a]\n[namespaces.b]\n[namespaces.c]\narena_size = '1MiB'";
    let whole = Daemon::with_config("").client().budget();
    for (flags, share) in [(&[][..], whole / 2), (&["--arena-size", "8MiB"], 4 << 20)] {
        let daemon = Daemon::with_config_and(config, |command| _ = command.args(flags));
        let budgets = ["a", "b", "c"].map(|name| daemon.join(name).unwrap().budget());
        assert_eq!(budgets, [share, share, 1 << 20]);
        mentions(fails(NotFound, daemon.join("default")), &["\"a\", \"b\", \"c\"", "--namespace"]);
    }
}

#[test]
fn a_namespace_has_its_own_arena_names_and_clients() {
    let daemon = Daemon::with_config(&two_tenants());
    let [apples, berries] = ["apples", "berries"].map(|name| daemon.join(name).unwrap());
    apples.queue("jobs").unwrap().put(b"apple").unwrap();
    let object = apples.put_object([1; KIB]).unwrap();

    assert_eq!((berries.queues().unwrap().len(), berries.clients().unwrap().len()), (0, 1));
    fails(Empty, berries.queue("jobs").unwrap().try_get());
    fails(Stale, berries.object(object.handle()));
    assert_ne!(apples.daemon_identity(), berries.daemon_identity());
    let arena = |name| rustix::fs::fstat(&daemon.greet(name).1[0]).unwrap().st_ino;
    assert_ne!(arena("apples"), arena("berries"));
}

#[test]
fn users_are_admitted_by_uid_and_by_primary_or_supplementary_group() {
    if lacks_root() {
        return;
    }
    let daemon = Daemon::with_config(&two_tenants());
    let alice = daemon.join_as(ALICE, &[], "apples").unwrap();
    assert_eq!(alice.clients().unwrap()[0].uid, ALICE);
    fails(Denied, daemon.join_as(ALICE, &[], "berries"));

    fails(Denied, daemon.join_as(BOB, &[], "berries"));
    daemon.join_as(BOB, &[TEAM], "berries").unwrap();
    fails(Denied, daemon.join_as(BOB, &[TEAM], "apples"));
    daemon.join_as(TEAM, &[], "berries").unwrap();
    let many: Vec<u32> = (TEAM - 500..=TEAM).collect();
    daemon.join_as(BOB, &many, "berries").unwrap();
    fails(Denied, daemon.join_as(BOB, &many[..500], "berries"));
}

#[test]
fn users_and_groups_can_be_named() {
    if lacks_root() {
        return;
    }
    let user = nix::unistd::User::from_name("nobody").unwrap().unwrap();
    let group = nix::unistd::Group::from_gid(user.gid).unwrap().unwrap().name;
    let config =
        format!("[namespaces.u]\nusers = ['nobody']\n[namespaces.g]\ngroups = ['{group}']");
    let daemon = Daemon::with_config(&config);
    daemon.join_as(user.uid.as_raw(), &[], "u").unwrap();
    daemon.join_as(BOB, &[user.gid.as_raw()], "g").unwrap();
    fails(Denied, daemon.join_as(BOB, &[user.gid.as_raw()], "u"));
}

#[test]
fn a_stranger_receives_no_descriptor_and_learns_no_names() {
    if lacks_root() {
        return;
    }
    let daemon = Daemon::with_config(&two_tenants());
    assert_eq!(as_user(ALICE, &[], || daemon.greet("apples")).1.len(), 2);
    // One is in no namespace, and the other is in another.
    for groups in [&[][..], &[TEAM]] {
        let [real, made_up] = ["apples", "plumbs"].map(|name| {
            let (answer, files) = as_user(CAROL, groups, || daemon.greet(name));
            assert!(files.is_empty());
            answer.replace(name, "NAME")
        });
        assert_eq!(real, made_up);
        mentions(&real, &["denied"]);
        assert!(["apples", "berries", "secret"].iter().all(|name| !real.contains(name)));
    }
    daemon.await_log(&format!("refusing a connection of user {CAROL}"));
}

#[test]
fn a_full_namespace_does_not_disturb_another() {
    if lacks_root() {
        return;
    }
    let daemon = Daemon::with_config(&two_tenants());
    let alice = daemon.join_as(ALICE, &[], "apples").unwrap();
    let hoard: Vec<_> = std::iter::from_fn(|| alice.try_create_object(64 * KIB).ok()).collect();
    thread::scope(|scope| {
        let blocked = scope.spawn(|| alice.create_object(MIB).map(drop));
        wait_until("she waits for memory", || alice.status().unwrap().arena.waiting == 1);

        let bob = daemon.join_as(BOB, &[TEAM], "berries").unwrap();
        let queue = bob.queue("jobs").unwrap();
        for round in 0..8 {
            // If another test has forked meanwhile, its child holds the last payload for a moment.
            queue.put_timeout(vec![round; 6 * MIB], DEADLINE).unwrap();
            assert_eq!(queue.get_timeout(DEADLINE).unwrap()[6 * MIB - 1], round);
        }
        assert!(!blocked.is_finished());
        drop(hoard);
        blocked.join().unwrap().unwrap();
    });
}

#[test]
fn the_sockets_mode_admits_no_more_than_it_must() {
    if lacks_root() {
        return;
    }
    let daemon = Daemon::with_config("");
    assert_eq!(daemon.permissions().1, 0o600);
    for (lists, mode) in [
        (format!("groups = [{TEAM}]"), 0o660),
        ("users = ['root']".into(), 0o600),
        (format!("users = [{ALICE}]"), 0o666),
        (format!("reader_groups = [{TEAM}]"), 0o660),
        (format!("groups = [{TEAM}, {BOB}]"), 0o666),
        (format!("readers = [{ALICE}]"), 0o666),
    ] {
        daemon.reload(&format!("[namespaces.default]\n{lists}"));
        assert_eq!(daemon.permissions().1, mode, "{lists}");
        if mode == 0o660 {
            assert_eq!(daemon.permissions().0, TEAM);
            daemon.join_as(BOB, &[TEAM], "default").unwrap();
            mentions(fails(Denied, daemon.join_as(BOB, &[], "default")), &["may not open"]);
        }
    }
}

#[test]
fn a_daemon_that_is_not_root_admits_itself_root_and_a_group_that_it_is_not_in() {
    if lacks_root() {
        return;
    }
    let daemon = Daemon::run_by(CAROL, &format!("[namespaces.default]\ngroups = [{TEAM}]"));
    daemon.join("default").unwrap();
    daemon.join_as(CAROL, &[], "default").unwrap();
    daemon.join_as(BOB, &[TEAM], "default").unwrap();
    mentions(fails(Denied, daemon.join_as(BOB, &[], "default")), &["does not admit"]);
}
