//! The supervisor as a process among others.

use std::os::unix::net::UnixDatagram;
use std::process::Stdio;

use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::net::sockopt::socket_acceptconn;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use rustix::process::{Resource, Rlimit, kill_process, prlimit};

use crate::kit::*;

fn files_of(daemon: &Daemon) -> Vec<String> {
    let names = fs::read_dir(daemon.directory()).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    names
}

const GIVEN_FILES: [&str; 3] = ["brokerd", "brokerd.toml", "log"];

/// Checks that `end` fails a call that waits and one that is new, and leaves a view readable.
fn assert_clients_fail(daemon: &Daemon, end: impl FnOnce(&Client)) {
    let client = daemon.client();
    let queue = client.queue("jobs").unwrap();
    queue.put(item(1)).unwrap();
    let view = queue.get().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| fails(Disconnected, queue.get_timeout(DEADLINE)));
        wait_until("it waits", || queue.info().unwrap().waiting_consumers == 1);
        end(&client);
    });
    fails(Disconnected, client.status());
    assert_eq!(number(&view), 1);
}

#[test]
fn it_never_tires_of_daemons_that_became_ready() {
    let daemon = Daemon::supervised();
    let client = daemon.client();
    under_load(&client, &daemon.client(), 12, || crash(&client));
    assert_eq!(daemon.log().matches("killed by signal 9; starting it again").count(), 12);
}

#[test]
fn it_gives_up_after_five_that_did_not_and_then_every_call_fails() {
    let mut daemon = Daemon::supervised();
    assert_clients_fail(&daemon, |client| {
        let small = Rlimit { current: Some(3), maximum: Some(3) };
        prlimit(Some(pid(daemon.process.0.id())), Resource::Nofile, small).unwrap();
        kill(loop_pid(client));
    });
    assert_eq!(daemon.process.wait().code(), Some(2));
    mentions(daemon.log(), &["giving up", "5 in a row"]);
    assert_eq!(daemon.log().matches("starting it again").count(), 5);
    assert_eq!(files_of(&daemon), GIVEN_FILES);
    fails(Unreachable, Client::connect(&daemon.socket));
}

#[test]
fn four_that_do_not_become_ready_cost_nothing() {
    let daemon = Daemon::supervised();
    let (client, supervisor) = (daemon.client(), daemon.process.0.id());
    let queue = client.queue("jobs").unwrap();
    queue.put(item(1)).unwrap();
    // Each new daemon waits at this pipe, until it is killed.
    let config = daemon.directory().join("brokerd.toml");
    fs::remove_file(&config).unwrap();
    mkfifoat(CWD, &config, Mode::RWXU).unwrap();
    for is_last in [false, false, false, false, true] {
        let mut running = None;
        wait_until("a daemon runs", || {
            running = children(supervisor).into_iter().find(|&child| !has_ended(child));
            running.is_some()
        });
        if is_last {
            fs::remove_file(&config).unwrap();
        }
        kill(running.unwrap());
    }
    assert_eq!(next(&queue), 1);
    assert_eq!(daemon.log().matches("starting it again").count(), 5);
}

#[test]
fn a_signal_to_stop_ends_both_processes_and_leaves_no_file() {
    for signal in [Signal::TERM, Signal::INT, Signal::QUIT] {
        // A shell starts its background jobs with two of these ignored.
        let launcher = ["--ignore-signal=INT,QUIT,CHLD", "prlimit", "--core=0"];
        let mut daemon = Daemon::supervised_with(&launcher, "");
        let process = loop_pid(&daemon.client());
        assert_clients_fail(&daemon, |_| daemon.process.signal(signal));
        assert!(daemon.process.wait().success() && has_ended(process));
        assert_eq!(files_of(&daemon), GIVEN_FILES);
    }
}

#[test]
fn it_ends_when_the_daemon_itself_is_told_to_stop() {
    let mut daemon = Daemon::supervised();
    kill_process(pid(loop_pid(&daemon.client())), Signal::TERM).unwrap();
    assert!(daemon.process.wait().success());
    assert_eq!(files_of(&daemon), GIVEN_FILES);
}

#[test]
fn it_takes_the_daemon_with_it_also_after_an_upgrade() {
    for upgrades in [false, true] {
        let daemon = Daemon::supervised();
        if upgrades {
            daemon.client().restart().unwrap();
        }
        let process = loop_pid(&daemon.client());
        assert_clients_fail(&daemon, |_| daemon.process.signal(Signal::KILL));
        wait_until("the daemon has ended", || has_ended(process));
    }
}

#[test]
fn as_a_first_process_it_reaps_orphans_restarts_and_stops() {
    let unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"];
    if lacks("PID namespaces", run(env().args(unshare).arg("true")).0 == 0) {
        return;
    }
    let mut daemon = Daemon::supervised_with(&unshare, "");
    let [supervisor] = children(daemon.process.0.id())[..] else { panic!("one child") };
    let queue = daemon.client().queue("jobs").unwrap();
    queue.put(item(1)).unwrap();

    let [first] = children(supervisor)[..] else { panic!("one daemon") };
    let mut enter = env();
    enter.args(["nsenter", "--pid", "--target", &supervisor.to_string()]);
    assert_eq!(run(enter.args(["sh", "-c", "sleep 60 >/dev/null 2>&1 &"])).0, 0);
    kill(children(supervisor).into_iter().find(|&child| child != first).unwrap());
    wait_until("the orphan has been reaped", || children(supervisor) == [first]);

    kill(first);
    queue.client().restart().unwrap();
    assert_eq!(next(&queue), 1);
    kill_process(pid(supervisor), Signal::TERM).unwrap();
    assert!(daemon.process.wait().success());
    assert_eq!(files_of(&daemon), GIVEN_FILES);
}

#[test]
fn an_idle_pair_is_never_woken() {
    let daemon = Daemon::supervised();
    let client = daemon.client();
    client.restart().unwrap();
    let processes = [daemon.process.0.id(), loop_pid(&client)];
    let time_run = || processes.map(|it| fs::read(format!("/proc/{it}/schedstat")).unwrap());
    wait_until("neither runs for a second", || {
        let before = time_run();
        thread::sleep(Duration::from_secs(1));
        time_run() == before
    });
}

#[test]
fn a_mistake_at_the_start_ends_it_with_status_2_and_no_second_try() {
    let daemon = Daemon::supervised();
    let other = daemon.directory().join("other.sock");
    for (launcher, socket, config, complaint) in [
        (&[][..], &daemon.socket, "", "is in use"),
        (&[], &other, "nonsense", "brokerd.toml"),
        (&["prlimit", "--fsize=1000000"], &other, "", "`ulimit -f` allows 976.6 KiB"),
    ] {
        let (status, text) = run(&mut command(launcher, socket, config));
        assert!(status == 2 && text.contains(complaint) && text.lines().count() == 1, "{text}");
        assert!(!other.exists());
    }
    daemon.client().status().unwrap();
}

#[test]
fn its_store_does_not_grow_as_clients_and_programs_come_and_go() {
    let daemon = Daemon::supervised();
    let (client, supervisor) = (daemon.client(), daemon.process.0.id());
    // The supervisor has heard all that a daemon said before it starts the next.
    crash(&client);
    let before = open_files(supervisor);
    for _ in 0..2 {
        (0..50).for_each(|_| drop((daemon.client(), daemon.plain_client())));
        let leavers = (daemon.client(), daemon.plain_client());
        daemon.crash_and(&client, || drop(leavers));
        daemon.install_build();
        client.restart().unwrap();
    }
    wait_until("the store is as it was", || open_files(supervisor) <= before);
}

#[test]
fn its_own_manager_hears_of_one_service_that_goes_on() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    let mut daemon = Daemon::supervised_with(&[&format!("NOTIFY_SOCKET={}", path.display())], "");
    daemon.client().restart().unwrap();
    daemon.process.signal(Signal::TERM);
    assert!(daemon.process.wait().success());

    manager.set_nonblocking(true).unwrap();
    let mut text = [0; 1024];
    let hear = || manager.recv(&mut text).ok().map(|len| text[..len].to_vec());
    let news = std::iter::from_fn(hear).map(|news| String::from_utf8(news).unwrap());
    let keys: Vec<_> = news.map(|news| news.split('=').next().unwrap().to_owned()).collect();
    assert_eq!(keys, ["READY", "READY", "STOPPING"]);
}

#[test]
fn the_last_flag_decides_and_a_store_that_is_another_processs_does_not_count() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("notify");
    let _manager = UnixDatagram::bind(&path).unwrap();
    let notify = format!("NOTIFY_SOCKET={}", path.display());
    for (launcher, flags, is_supervised) in [
        (&[][..], &["--supervise", "--no-supervise"][..], false),
        (&[], &["--no-supervise", "--supervise"], true),
        (&[&notify, "FDSTORE=100", "SYSTEMD_EXEC_PID=1"], &[], true),
    ] {
        let daemon = Daemon::launch(|socket| {
            let mut command = command(launcher, socket, "");
            command.args(flags);
            command
        });
        assert_eq!(loop_pid(&daemon.client()) != daemon.process.0.id(), is_supervised, "{flags:?}");
    }
}

#[test]
fn a_piped_config_holds_through_crashes_and_reloads() {
    let script = "exec \"$0\" --config <(cat \"$2\") \"$3\" \"$4\"";
    let config = "[namespaces.default]\nper_client.max_bytes = '1MiB'";
    let daemon = Daemon::supervised_with(&["bash", "-c", script], config);
    let client = daemon.client();
    crash(&client);
    daemon.reload("");
    mentions(client.restart().unwrap_err(), &["pipe"]);
    fails(Limit, client.create_object(2 * MIB));
}

#[test]
fn a_new_one_can_start_as_soon_as_a_killed_one_has_been_waited_for() {
    let mut daemon = Daemon::supervised();
    // This stands for a daemon that takes a while to die, with the listener still open.
    let supervisor = pidfd_open(pid(daemon.process.0.id()), PidfdFlags::empty()).unwrap();
    let copy = |number| pidfd_getfd(&supervisor, number, PidfdGetfdFlags::empty()).ok();
    let listener = (3..20).filter_map(copy).find(|file| socket_acceptconn(file) == Ok(true));
    let process = loop_pid(&daemon.client());
    daemon.process.kill();
    wait_until("the daemon has ended", || has_ended(process));
    let _next = Process::spawn(command(&[], &daemon.socket, "").stderr(Stdio::null()));
    wait_until("it has found the socket open", || sockets_at(&daemon.socket) > 1);
    drop(listener);
    daemon.client().status().unwrap();
}
