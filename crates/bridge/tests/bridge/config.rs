//! The config file, its example and the unit.

use crate::kit::*;

tests! { Alone:
    the_example_is_valid_however_it_is_saved,
    the_configs_in_the_manual_are_valid,
    a_mistake_is_named_and_a_secret_is_not,
    the_unit_verifies_and_is_confined needs "systemd-analyze",
}

const EXAMPLE: &str = include_str!("../../../../config/bridge.toml");
const UNIT: &str = include_str!("../../../../systemd/brokerd-bridge.service");

/// The status and the output of `--check`.
fn check(config: impl AsRef<[u8]>) -> (i32, String) {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("bridge.toml"), config).unwrap();
    fs::write(directory.path().join("nats.token"), "token").unwrap();
    let mut bridge = command(BRIDGE);
    bridge.current_dir(&directory).args(["--check", "--config", "bridge.toml"]);
    let output = bridge.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

fn the_example_is_valid_however_it_is_saved() {
    let enable = |line: &'static str| line.strip_prefix('#').filter(|rest| !rest.starts_with(' '));
    let lines: Vec<_> = EXAMPLE.lines().map(|line| enable(line).unwrap_or(line)).collect();
    let clean = check(lines.join("\n"));
    let shares =
        "[[offer]]\nservice = 'speech'\n[[use]]\nservice = 'translate'\n[[use]]\ntasks = 'render'";
    assert_eq!(clean, check(format!("{EXPORT}[[import]]\nqueue = 'results'\n{shares}")));
    mentions(&clean.1, &["is valid", r#"export queue "jobs" to "brokerd.jobs""#]);

    let windows = format!("\u{feff}{}", lines.join("\r\n"));
    assert_eq!(check(&windows), clean);
    assert_eq!(check(windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()), clean);
}

fn the_configs_in_the_manual_are_valid() {
    let blocks = include_str!("../../../../docs/scaling.md").split("```toml\n").skip(1);
    let configs: Vec<&str> = blocks.map(|rest| rest.split("```").next().unwrap()).collect();
    assert!(!configs.is_empty());
    for config in configs {
        let (status, text) = check(config);
        assert_eq!(status, 0, "{text}");
    }
}

fn a_mistake_is_named_and_a_secret_is_not() {
    let mistakes = [
        ("", "no route"),
        ("[[export]]\nqueu = 'jobs'", "line 2: unknown field `queu`"),
        ("[[export]]\nqueue = 'my jobs'", "give the route a `subject`"),
        ("[[export]]\nqueue = 'a'\nsubject = 'a.*'", "line 3: \"a.*\" is no subject"),
        ("[[export]]\nqueue = 'a'\nstream = 'a.b'", "\"a.b\" cannot name"),
        ("[[export]]\nqueue = 'a'\nack_wait = 5", "only an import"),
        ("[[export]]\nqueue = 'a'\npickle = true", "only an import"),
        ("[[import]]\nqueue = 'a'\nwindow = 0", "0 is not from 1 to 32768"),
        ("[[import]]\nqueue = 'a'\nack_wait = 'soon'", "\"soon\" is not a time"),
        ("[streams]\nmax_bytes = 'lots'", "\"lots\" is not a size"),
        (&format!("{EXPORT}{EXPORT}"), "exported twice"),
        (&format!("{IMPORT}{EXPORT}"), "circle"),
        ("[nats]\nservers = ['http://127.0.0.1']", "is no address"),
        ("[nats]\nservers = 'nats://ada:sesame@127.0.0.1'", "has credentials in it"),
        ("[[offer]]\nservice = 'a'\n[[use]]\nservice = 'a'", "could circle"),
        ("[[offer]]\nservice = 'a'\nsequence_idle = 5", "only the [[use]]"),
        ("[[offer]]\ntasks = 'a'\n[[use]]\ntasks = 'a.f'", "could circle"),
        ("[[use]]\ntasks = 'a'\nservice = 'a'", "either a `service` or `tasks`"),
        ("[nats]\nservers = []", "line 2: `servers` is empty"),
        ("[export]\nqueue = 'a'", "double brackets"),
        ("[[export]]\nqueue = 'a'\nwindow = '16'", "line 3: expected a whole number"),
        ("nats = 'nats://ada:sesame@127.0.0.1'", "line 1: expected a table, like [nats]"),
        ("[nats]\npassword = 'sesame'", "`password_file`"),
        ("[nats]\npassword = sesame", "line 2"),
        (&format!("[nats]\ntoken_file = 'sesame'\n{EXPORT}"), "cannot read the `token_file`"),
        (&format!("[nats]\nuser = 'ada'\n{EXPORT}"), "`user` with `password_file`"),
        (&format!("[nats]\ncredentials_file = 'bridge.toml'\n{EXPORT}"), "JWT"),
        (&format!("[nats]\nca_file = 'bridge.toml'\n{EXPORT}"), "PEM"),
    ];
    for (config, complaint) in mistakes {
        let (status, text) = check(config);
        mentions(&text, &["bridge.toml", complaint]);
        assert!(status == 2 && !text.contains("sesame"), "{status}: {text}");
    }
}

fn the_unit_verifies_and_is_confined() {
    let directory = tempfile::tempdir().unwrap();
    let unit = directory.path().join("brokerd-bridge.service");
    fs::write(&unit, UNIT.replace("/usr/bin/brokerd-bridge", BRIDGE)).unwrap();
    for arguments in ["verify --man=no", "security --offline=yes --threshold=20"] {
        let output =
            command("systemd-analyze").args(arguments.split(' ')).arg(&unit).output().unwrap();
        let complaints = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && !complaints.contains("brokerd-bridge"), "{output:?}");
    }
}
