//! `brokerctl restart`, with good programs and bad ones.

use std::os::unix::fs::symlink;

use crate::crashes::hold_everything;
use crate::kit::*;

/// Checks that a restart fails for `reason`, and that a stream hardly notices.
#[track_caller]
fn assert_not_replaced(daemon: &Daemon, reason: &str) {
    under_load(&daemon.client(), &daemon.plain_client(), 1, || {
        let (status, text) = daemon.restart();
        assert_eq!(status, 2, "{text}");
        mentions(text, &["not replaced", reason]);
    });
}

#[test]
fn all_that_clients_hold_and_wait_for_is_intact() {
    let daemon = Daemon::supervised();
    hold_everything(&daemon, |client| {
        let build = daemon.install_build();
        let (status, text) = daemon.restart();
        assert_eq!((status, running_build(client)), (0, build), "{text}");
        mentions(text, &[&format!("has taken over, as process {}", loop_pid(client))]);
    });
}

#[test]
fn streams_go_on_through_rings_and_the_plain_socket() {
    let daemon = Daemon::supervised();
    let (ring, plain) = (daemon.client(), daemon.plain_client());
    under_load(&ring, &plain, 3, || ring.restart().unwrap());
    under_load(&plain, &ring, 3, || plain.restart().unwrap());
    assert_eq!(daemon.log().matches("handing over").count(), 6);
}

#[test]
fn a_link_that_now_points_elsewhere_is_followed() {
    let daemon = Daemon::supervised();
    let release = copy_program(BROKERD, daemon.directory());
    fs::remove_file(daemon.program()).unwrap();
    symlink(&release, daemon.program()).unwrap();
    let client = daemon.client();
    client.restart().unwrap();
    assert_eq!(running_build(&client), release.metadata().unwrap().ino());
}

#[test]
fn a_program_that_fails_the_rehearsal_changes_nothing() {
    let daemon = Daemon::supervised();
    let process = loop_pid(&daemon.client());
    fs::remove_file(daemon.program()).unwrap();
    assert_not_replaced(&daemon, "No such file");
    fs::write(daemon.program(), "").unwrap();
    assert_not_replaced(&daemon, "Permission denied");
    for (script, reason) in [
        ("echo libc is too old >&2; exit 1", "libc is too old"),
        ("exit 0", "it ended"),
        ("kill -KILL $$", "SIGKILL"),
    ] {
        daemon.install_script(script);
        assert_not_replaced(&daemon, reason);
    }
    assert_eq!(loop_pid(&daemon.client()), process);
    daemon.install_build();
    assert_eq!(daemon.restart().0, 0);
}

/// Each takes ten seconds, so they wait together.
#[test]
fn a_program_that_hangs_is_killed_in_the_rehearsal_or_after_it() {
    thread::scope(|scope| {
        scope.spawn(|| {
            let daemon = Daemon::supervised();
            let client = daemon.client();
            daemon.install_script("exec sleep 100");
            let process = loop_pid(&client);
            let asker = client.clone();
            let restart = scope.spawn(move || asker.restart());
            wait_until("it rehearses", || !children(process).is_empty());
            assert_eq!(loop_pid(&daemon.client()), process);
            assert!(!restart.is_finished());
            mentions(fails(Other, restart.join().unwrap()), &["did not answer"]);
            assert_eq!(children(process), []);
        });
        let daemon = Daemon::supervised();
        daemon.install_impostor("exec sleep 100");
        assert_not_replaced(&daemon, "failed to start");
        mentions(daemon.log(), &["has not become ready"]);
    });
}

#[test]
fn a_program_that_passes_the_rehearsal_and_then_fails_gives_way_to_the_last() {
    let daemon = Daemon::supervised();
    let client = daemon.client();
    for script in ["exit 0", "exit 2", "exit 75", "kill -KILL $$"] {
        daemon.install_impostor(script);
        assert_not_replaced(&daemon, "failed to start");
    }
    let upgrade = daemon.install_build();
    client.restart().unwrap();
    daemon.install_impostor("exit 1");
    assert_not_replaced(&daemon, "failed to start");
    assert_eq!(running_build(&client), upgrade, "it went back to the supervisor's program");
}

#[test]
fn a_crash_is_recovered_by_the_program_that_ran_whatever_is_installed() {
    let daemon = Daemon::supervised();
    let client = daemon.client();
    under_load(&client, &daemon.client(), 1, || {
        let upgrade = daemon.install_build();
        crash(&client);
        assert_eq!(running_build(&client), original_build());
        client.restart().unwrap();
        fs::remove_file(daemon.program()).unwrap();
        for _ in 0..2 {
            crash(&client);
            assert_eq!(running_build(&client), upgrade);
        }
        let name = fs::read_to_string(format!("/proc/{}/comm", loop_pid(&client)));
        assert_eq!(name.unwrap(), "brokerd\n");
        let next = daemon.install_build();
        client.restart().unwrap();
        assert_eq!(running_build(&client), next);
    });
    mentions(daemon.reload(""), &["reloaded"]);
}

#[test]
fn a_crash_during_the_rehearsal_only_delays_the_restart() {
    let daemon = Daemon::supervised();
    let client = daemon.client();
    daemon.install_script("exec sleep 100");
    thread::scope(|scope| {
        scope.spawn(|| daemon.client().restart().unwrap());
        let process = loop_pid(&client);
        let is_asleep = |child: &u32| {
            fs::read(format!("/proc/{child}/comm")).is_ok_and(|name| name == b"sleep\n")
        };
        wait_until("it rehearses", || children(process).iter().any(is_asleep));
        let rehearsal = children(process)[0];
        daemon.install_build();
        crash(&client);
        wait_until("the rehearsal has gone with its daemon", || has_ended(rehearsal));
    });
    assert_ne!(running_build(&client), original_build());
}

#[test]
fn several_at_once_all_succeed() {
    let daemon = Daemon::supervised();
    let clients = [(); 4].map(|()| daemon.client());
    under_load(&daemon.client(), &daemon.client(), 2, || {
        let before = loop_pid(&clients[0]);
        thread::scope(|scope| {
            for client in &clients {
                scope.spawn(move || {
                    client.restart().unwrap();
                    assert_ne!(loop_pid(client), before);
                });
            }
        });
    });
}

#[test]
fn a_daemon_that_nobody_supervises_refuses() {
    let daemon = Daemon::start();
    let (status, text) = daemon.restart();
    assert_eq!((status, loop_pid(&daemon.client())), (2, daemon.process.0.id()));
    mentions(text, &["--no-supervise"]);
}

#[test]
fn a_member_who_is_no_operator_is_denied() {
    if lacks_root() {
        return;
    }
    let daemon = Daemon::supervised_with(&[], &format!("[namespaces.default]\nusers = [{ALICE}]"));
    let alice = daemon.join_as(ALICE, &[], "default").unwrap();
    for _ in 0..2 {
        let process = loop_pid(&alice);
        mentions(fails(Denied, alice.restart()), &[&ALICE.to_string(), "root"]);
        assert_eq!(loop_pid(&alice), process);
        daemon.client().restart().unwrap();
    }
}
