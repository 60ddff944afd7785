use std::fs;
use std::path::Path;

use brokerd_protocol::address::SYSTEM_SOCKET;
use brokerd_protocol::{DEFAULT_NAMESPACE, Settings};

use super::budget::cgroup_limit;
use super::{Config, file, text};

const SHIPPED: &str = include_str!("../../../../config/brokerd.toml");

fn parse(bytes: impl AsRef<[u8]>) -> Result<Config, String> {
    let mut config = Config::new(SYSTEM_SOCKET);
    file::apply(Path::new("test.toml"), &text::decode(bytes.as_ref()), &mut config)?;
    Ok(config)
}

fn queue(line: &str) -> Settings {
    let config = parse(format!("[namespaces.default.queues.q]\n{line}")).unwrap();
    config.namespaces[DEFAULT_NAMESPACE].queues["q"].clone()
}

#[test]
fn the_shipped_config_shows_the_defaults() {
    let defaults = Config::new(SYSTEM_SOCKET);
    assert_eq!(parse(SHIPPED).unwrap(), defaults);

    let uncomment = |line: &str| match line.strip_prefix('#') {
        Some(rest) if !rest.starts_with(' ') || rest.starts_with(" [") => format!("{rest}\n"),
        _ => format!("{line}\n"),
    };
    let mut shown = parse(SHIPPED.lines().map(uncomment).collect::<String>()).unwrap();
    let frames = shown.namespaces.get_mut(DEFAULT_NAMESPACE).unwrap().queues.remove("frames");
    assert_eq!(shown, defaults);

    // A queue with no settings opens with those shown only if they are what it has.
    let directory = tempfile::tempdir().unwrap();
    let daemon = crate::Daemon::start(Config::new(directory.path().join("socket"))).unwrap();
    let client = brokerd_client::Client::connect(daemon.socket()).unwrap();
    client.queue("frames").unwrap();
    client.queue_with("frames", &frames.unwrap()).unwrap();
}

#[test]
fn every_key_is_known_shipped_and_documented() {
    let manual = include_str!("../../../../docs/configuration.md");
    let headings = ["", "[namespaces.a]", "[namespaces.a.queues.q]", "[namespaces.a.per_user]"];
    for (section, heading) in file::SECTIONS.iter().zip(headings) {
        for key in section.keys {
            let outcome = parse(format!("{heading}\n{key} = 1"));
            assert!(!outcome.is_err_and(|error| error.contains("unknown key")), "{key}");
            assert!(SHIPPED.contains(key) && manual.contains(&format!("`{key}`")), "{key}");
        }
    }
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = "# Café\n[namespaces.default]\narena_size = \"64MiB\"\nusers = [7, 8]\n";
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let saved: [Vec<u8>; 7] = [
        windows.clone().into(),
        clean.replace('\n', "\r").into(),
        clean.replace('\n', " \t\n\u{a0}\u{a0}").into(),
        format!("{}\x1a", clean.trim_end()).into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        clean.chars().map(|latin| latin as u8).collect(),
    ];
    assert_ne!(parse(clean).unwrap(), parse("").unwrap());
    for bytes in saved {
        assert_eq!(parse(&bytes), parse(clean), "{bytes:?}");
    }
}

#[test]
fn sizes_and_durations_read_as_people_write_them() {
    for size in ["'64MiB'", "'64 mib'", "' 64 Mi '", "67108864", "67_108_864", "'67108864'"] {
        assert_eq!(queue(&format!("max_bytes = {size}")).max_bytes, Some(64 << 20), "{size}");
    }
    assert_eq!(queue("max_bytes = '1.5 GB'").max_bytes, Some(1_500_000_000));
    for (ttl, seconds) in [("'30s'", 30.), ("'1 min'", 60.), ("30", 30.), ("0.5", 0.5)] {
        assert_eq!(queue(&format!("ttl = {ttl}")).ttl_us, Some((seconds * 1e6) as u64), "{ttl}");
    }
}

#[test]
fn a_mistake_is_reported_with_its_line_and_the_way_out() {
    let cases = [
        ("[namespace.a]", "did you mean \"namespaces\""),
        ("Socket = 'x'", "did you mean \"socket\""),
        ("log_format = 'jsno'", "did you mean \"json\""),
        ("users = []", "belongs under [namespaces.NAME]"),
        ("arena_size = 64MiB", "write arena_size = \"64MiB\""),
        ("arena_size = 1.5 GB", "write arena_size = \"1.5 GB\""),
        ("arena_size = “64MiB”", "straight quotes"),
        ("arena_size = '64 MiBs'", "\"64 MiBs\" is not a size"),
        ("arena_size = '1,5 GB'", "\"1,5 GB\" is not a size"),
        ("arena_size = -1", "not a size"),
        ("arena_size = 64", "choose from 64.0 KiB"),
        ("arena_size = 'atuo'", "did you mean \"auto\""),
        ("socket = ''", "0 bytes long"),
        ("socket = '~/brokerd.sock'", "write the full path"),
        ("socket = '$XDG_RUNTIME_DIR/brokerd.sock'", "write the full path"),
        ("namespaces = 1", "not a table"),
        ("[[namespaces.a]]", "a list is not a table"),
        ("[namespaces.' a']", "begins or ends with a space"),
        ("namespaces.a.users = ['roott']", "the nearest is \"root\""),
        ("namespaces.a = { users = [0], readers = ['root'] }", "both as a member and as a reader"),
        ("namespaces.a.per_user.max_connections = 0", "at least 1"),
        ("namespaces.a.queues.q.max-items = 1", "did you mean \"max_items\""),
        ("namespaces.a.queues.q.max_items = 1.5", "1.5 is not a whole number"),
        ("namespaces.a.queues.q.max_attempts = 5000000000", "too large"),
        ("namespaces.a.queues.q.order = 'fofi'", "did you mean \"fifo\""),
        ("namespaces.a.queues.q.durable = 'no'", "true or false"),
        ("namespaces.a.queues.q.durable = False", "in lower case"),
        ("[namespaces.a.queues.images.raw]", "a dot needs quotes"),
    ];
    for (line, advice) in cases {
        let error = parse(format!("\u{feff}# A comment\r\n\r\n{line}\r\n# Another")).unwrap_err();
        assert!(error.contains("line 3:") && error.contains(advice), "{line}: {error}");
    }
    let error = parse("[namespaces.a.queues.q]\nttl = 1\nmax_items = 0").unwrap_err();
    assert!(error.contains("line 3:") && error.contains("cannot be 0"), "{error}");
}

#[test]
fn a_budget_must_have_room_for_its_namespaces_and_their_queues() {
    let crowded = parse("arena_size = '64KiB'\n[namespaces.a]\n[namespaces.b]").unwrap();
    assert!(crowded.plans().is_err_and(|error| error.contains("cannot split")));
    let queues: String = (0..17).map(|name| format!("[namespaces.a.queues.{name}]\n")).collect();
    let crowded = parse(format!("arena_size = '64KiB'\n{queues}")).unwrap();
    assert!(crowded.plans().is_err_and(|error| error.contains("allows 16")));
}

/// The limit of a process in `membership`, where the group `root` is mounted with these files.
fn limit(filesystem: &str, root: &str, membership: &str, files: &[(&str, &str)]) -> Option<u64> {
    let point = tempfile::Builder::new().prefix("with space").tempdir().unwrap();
    for (file, text) in files {
        let path = point.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }
    let escaped = point.path().to_str().unwrap().replace(' ', "\\040");
    cgroup_limit(&format!("40 36 0:36 {root} {escaped} rw shared:9 - {filesystem}\n"), membership)
}

#[test]
fn the_tightest_of_nested_cgroup_v2_limits_counts() {
    let unified = "cgroup2 cgroup2 rw";
    let nested = [("a/memory.max", "500"), ("a/b/memory.max", "max"), ("a/b/c/memory.max", "900")];
    assert_eq!(limit(unified, "/", "0::/a/b/c", &nested), Some(500));
    assert_eq!(limit(unified, "/", "0::/other", &nested), None);
    assert_eq!(limit(unified, "/pod", "0::/pod/a/b", &nested), Some(500));
    let throttled = [("memory.max", "500"), ("memory.high", "400")];
    assert_eq!(limit(unified, "/", "0::/", &throttled), Some(400));
}

#[test]
fn the_tightest_of_nested_cgroup_v1_limits_counts() {
    let memory = "cgroup cgroup rw,cpu,memory";
    let membership = "5:pids:/elsewhere\n4:cpu,memory:/docker/a/b\n0::/";
    let nested = [("a/memory.limit_in_bytes", "500"), ("a/b/memory.limit_in_bytes", "900")];
    assert_eq!(limit(memory, "/docker", membership, &nested), Some(500));
    assert_eq!(limit("cgroup cgroup rw,pids", "/docker", membership, &nested), None);
    let hidden = [("memory.stat", "rss 1\nhierarchical_memory_limit 200\ntotal_rss 1")];
    assert_eq!(limit(memory, "/docker/a/b", membership, &hidden), Some(200));
}
