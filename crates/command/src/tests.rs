use std::path::Path;

use brokerd_daemon::{Config, Daemon};
use brokerd_protocol::address::SYSTEM_SOCKET;
use brokerd_protocol::{DEFAULT_NAMESPACE, Settings};

use crate::{file, schema, text};

const SHIPPED: &str = include_str!("../../../config/brokerd.toml");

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
    let daemon = Daemon::start(Config::new(directory.path().join("socket"))).unwrap();
    let client = brokerd_client::Client::connect(daemon.socket()).unwrap();
    client.queue("frames").unwrap();
    client.queue_with("frames", &frames.unwrap()).unwrap();
}

#[test]
fn every_key_is_known_shipped_and_documented() {
    let manual = include_str!("../../../docs/configuration.md");
    let headings = ["", "[namespaces.a]", "[namespaces.a.queues.q]", "[namespaces.a.per_user]"];
    for (section, heading) in schema::SECTIONS.iter().zip(headings) {
        // Serde's error lists the keys that it knows.
        let refusal = toml::from_str::<schema::File>(&format!("{heading}\nx = 1")).err().unwrap();
        let known: Vec<_> = refusal.message().split('`').skip(3).step_by(2).collect();
        assert_eq!(known, section.keys);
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
    assert_eq!(queue(&format!("order = 'Shuffle'\nseed = {}", u64::MAX)).seed, Some(u64::MAX));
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
        ("namespaces.a.per_user = ['1MiB']", "per_user: a list is not a table"),
        ("namespaces.a.per_user.max_queue = 1", "did you mean \"max_queues\""),
        ("namespaces.a.queues.q.users = []", "belongs under [namespaces.NAME]"),
        ("[namespaces.a.queues.'caf\u{fffd}']", "not UTF-8"),
        ("namespaces.a.queues.q.max_bytes = true", "max_bytes: true is not a size"),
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
    let error = parse("[namespaces.a]\ngroups = 7\nreader_groups = [7]").unwrap_err();
    assert!(error.contains("line 3:") && error.contains("group 7"), "{error}");
    let unmarked: Vec<_> = "socket = 'a'".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(parse(unmarked).is_err_and(|error| error.contains("save the file as UTF-8")));
}

#[test]
fn a_budget_must_have_room_for_its_namespaces_and_their_queues() {
    let crowded = parse("arena_size = '64KiB'\n[namespaces.a]\n[namespaces.b]").unwrap();
    assert!(crowded.plans().is_err_and(|error| error.contains("cannot split")));
    let queues: String = (0..17).map(|name| format!("[namespaces.a.queues.{name}]\n")).collect();
    let crowded = parse(format!("arena_size = '64KiB'\n{queues}")).unwrap();
    assert!(crowded.plans().is_err_and(|error| error.contains("allows 16")));
}
