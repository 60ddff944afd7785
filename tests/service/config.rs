//! Where the daemon's settings come from, `--check`, and the log's format.

use crate::kit::*;

fn check(config: &str, adjust: impl FnOnce(&mut Command) -> &mut Command) -> (i32, String) {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("brokerd.toml");
    fs::write(&file, config).unwrap();
    run(adjust(clean(BROKERD).arg("--check").env("BROKERD_CONFIG", file)))
}

#[test]
fn flags_beat_the_environment_which_beats_the_file() {
    let config = "socket = '/file.sock'\n[namespaces.default]\narena_size = '1MiB'";
    let environment = [("BROKERD_SOCKET", "/env.sock"), ("BROKERD_ARENA_SIZE", "2MiB")];
    let flags = ["--socket", "/flag.sock", "--arena-size", "3MiB"];
    let empty = environment.map(|(name, _)| (name, ""));
    mentions(check(config, |it| it.envs(empty)).1, &["/file.sock", "1.0 MiB"]);
    mentions(check(config, |it| it.envs(environment)).1, &["/env.sock", "2.0 MiB"]);
    mentions(check(config, |it| it.envs(environment).args(flags)).1, &["/flag.sock", "3.0 MiB"]);
}

#[test]
fn check_passes_a_good_config_beside_its_running_daemon_and_fails_a_bad_one() {
    let daemon = Daemon::with_config("");
    let (status, text) = run(clean(BROKERD).arg("--check").args(arguments(&daemon.socket, "")));
    assert_eq!(status, 0, "{text}");
    daemon.client().status().unwrap();

    let (status, text) = check("\n[namespaces.default]\narena_sise = 1", |it| it);
    assert_eq!(status, 2);
    mentions(text, &["brokerd.toml", "line 3", "\"arena_sise\"", "\"arena_size\""]);
    let (status, text) = check("", |it| it.env("BROKERD_ARENA_SIZE", "plenty"));
    assert_eq!(status, 2);
    mentions(text, &["BROKERD_ARENA_SIZE", "plenty"]);
}

#[test]
fn a_daemon_with_a_bad_config_does_not_start() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("brokerd.sock");
    let config = "[namespaces.default.queues.jobs]\ndurable = true";
    let (status, text) = run(clean(BROKERD).args(arguments(&socket, config)));
    assert_eq!(status, 2);
    mentions(text, &["\"jobs\"", "durable", "state_dir"]);
    assert!(!socket.exists());
}

#[test]
fn a_private_daemon_reads_no_config() {
    let daemon = Daemon::launch(|socket| {
        let mut command = clean(BROKERD);
        command.env("BROKERD_CONFIG", socket.with_file_name("missing.toml"));
        command.args(["--private", "--socket"]).arg(socket);
        command
    });
    daemon.client().status().unwrap();
}

#[test]
fn declared_queues_exist_from_the_start_and_come_back_as_declared() {
    let daemon =
        Daemon::with_config("[namespaces.default.queues.frames]\nmax_items = 2\nttl = '1 min'");
    let client = daemon.client();
    let frames = client.existing_queue("frames").unwrap();
    assert_eq!(frames.info().unwrap().ttl_us, Some(60_000_000));
    frames.delete().unwrap();

    fails(Conflict, client.queue_with("frames", &Settings::new().max_items(3)));
    let frames = client.queue("frames").unwrap();
    (0..2).for_each(|_| frames.try_put(b"frame").unwrap());
    fails(Full, frames.try_put(b"frame"));
}

#[test]
fn a_json_log_has_one_object_a_line_and_a_text_log_no_control_characters() {
    for format in ["json", "text"] {
        let daemon = Daemon::with_config(&format!("log_format = '{format}'"));
        daemon.reload("\"evil\\u001b[2J\\n\" = 1");
        let log = daemon.log();
        assert_eq!(log.lines().count(), 2, "{log}");
        assert!(!log.contains('\x1b'));
        let parsed: Result<Vec<serde_json::Value>, _> =
            log.lines().map(serde_json::from_str).collect();
        assert_eq!(parsed.is_ok(), format == "json");
        if let Ok(lines) = parsed {
            assert_eq!(lines[1]["level"], "ERROR");
            assert!(lines[1]["timestamp"].is_string());
            mentions(&lines[1]["message"], &["evil", "line 1"]);
        }
    }
    let daemon = Daemon::with_config_and("log_format = 'text'", |command| {
        command.args(["--log-format", "json"]);
    });
    assert!(daemon.log().starts_with('{'));
}

#[test]
fn the_configs_in_the_docs_are_valid() {
    let pages = [
        include_str!("../../docs/configuration.md"),
        include_str!("../../docs/security.md"),
        include_str!("../../docs/service.md"),
    ];
    let blocks = pages.iter().flat_map(|page| page.split("```toml\n").skip(1));
    let configs: Vec<&str> = blocks.map(|rest| rest.split("```").next().unwrap()).collect();
    assert!(!configs.is_empty());
    for config in configs {
        // The group exists only where the service is installed.
        let (status, text) = check(&config.replace("[\"brokerd\"]", "[0]"), |it| it);
        assert_eq!(status, 0, "{text}");
    }
}
