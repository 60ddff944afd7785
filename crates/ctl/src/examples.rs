//! The examples at the end of each command's help, and of its man page.

use clap::Command;

/// Each command, with what its examples do and how they are typed.
const EXAMPLES: &[(&str, &[(&str, &str)])] = &[
    (
        "put",
        &[
            ("Send a text", "printf hello | brokerctl put greetings"),
            ("Send each file as a message", "brokerctl put photos *.jpg"),
            ("Send each file's name", "find . -name '*.log' -print0 | brokerctl put logs --null"),
            ("Read back what `get --json` wrote", "brokerctl put jobs --from-json jobs.jsonl"),
        ],
    ),
    (
        "get",
        &[
            ("Wait for one message", "brokerctl get photos > photo.jpg"),
            ("Print messages as they come", "brokerctl get logs --follow --lines"),
            ("Move the backlog to a file", "brokerctl get jobs --all --json > jobs.jsonl"),
        ],
    ),
    (
        "work",
        &[
            (
                "Compress the files that are named, four at a time",
                "brokerctl work logs --all -j 4 -- gzip -- {}",
            ),
            (
                "Give each payload to a script's standard input",
                "brokerctl work jobs --job-log jobs.log -- ./handle",
            ),
            (
                "Use the payload within a word",
                r#"brokerctl work logs -- sh -c 'cp -- "$1" "$1.old"' sh {}"#,
            ),
        ],
    ),
    (
        "queue",
        &[
            ("See what there is", "brokerctl queue list"),
            ("See why messages have failed", "brokerctl queue peek jobs.dead"),
        ],
    ),
    (
        "queue create",
        &[(
            "Make producers wait at 1,000 messages",
            "brokerctl queue create jobs --max-items 1000",
        )],
    ),
    (
        "queue update",
        &[
            ("Keep a queue on disk from now on", "brokerctl queue update jobs --durable"),
            ("Remove its bound", "brokerctl queue update jobs --max-items 0"),
        ],
    ),
    ("queue pause", &[("Let the workers wait during a deployment", "brokerctl queue pause jobs")]),
    ("queue resume", &[("Let them go on", "brokerctl queue resume jobs")]),
    ("queue reopen", &[("Take puts again after a shutdown", "brokerctl queue reopen jobs")]),
    ("queue list", &[("Print every name", "brokerctl queue list --json | jq -r '.[].name'")]),
    (
        "queue show",
        &[
            ("Show a queue", "brokerctl queue show jobs"),
            ("Show a topic's group", "brokerctl queue show news --group mail"),
        ],
    ),
    (
        "queue peek",
        &[
            ("Show three dead letters in full", "brokerctl queue peek jobs.dead -n 3 --json"),
            ("See who is stuck on what", "brokerctl queue peek jobs --claimed"),
        ],
    ),
    (
        "queue join",
        &[("Wait up to an hour for the workers", "brokerctl queue join jobs --timeout 1h")],
    ),
    (
        "queue end-epoch",
        &[("Let each `get --epoch` stop here", "brokerctl queue end-epoch samples")],
    ),
    (
        "queue requeue",
        &[("Try the ten oldest dead letters again", "brokerctl queue requeue jobs -n 10")],
    ),
    ("queue purge", &[("Drop the dead letters", "brokerctl queue purge jobs.dead")]),
    (
        "queue shutdown",
        &[("Let the workers finish the backlog and exit", "brokerctl queue shutdown jobs")],
    ),
    (
        "queue delete",
        &[
            ("Delete a queue", "brokerctl queue delete jobs"),
            ("Delete a topic's group", "brokerctl queue delete news --group mail"),
        ],
    ),
    (
        "publish",
        &[("Publish each new line of a log", "tail -f app.log | brokerctl publish news --lines")],
    ),
    (
        "subscribe",
        &[
            ("Print all that is published from now on", "brokerctl subscribe news --lines"),
            ("Share the messages with others", "brokerctl subscribe news --group mail --json"),
        ],
    ),
    (
        "object",
        &[
            ("Store a file", "brokerctl object put weights model.bin"),
            ("Read it back", "brokerctl object get weights > copy.bin"),
        ],
    ),
    ("object put", &[("Store a new version", "brokerctl object put weights model.bin --replace")]),
    ("object get", &[("Copy an object to a file", "brokerctl object get weights > model.bin")]),
    ("object list", &[("List those without names too", "brokerctl object list --all")]),
    ("object delete", &[("Free two names", "brokerctl object delete weights labels")]),
    (
        "call",
        &[(
            "Print each response on a line",
            "printf hello | brokerctl call translate --lines --timeout 30s",
        )],
    ),
    (
        "backup",
        &[
            ("Copy all durable queues", "brokerctl backup monday.backup"),
            ("Compress a copy of one queue", "brokerctl backup - jobs | zstd > jobs.zst"),
        ],
    ),
    ("restore", &[("Go back to a backup", "brokerctl restore monday.backup --replace")]),
    ("status", &[("Print the bytes in use", "brokerctl status --json | jq .arena.used_bytes")]),
    ("clients", &[("List those of one namespace", "brokerctl clients --namespace training")]),
    ("memory", &[("Show the largest holder", "brokerctl memory --json | jq '.holders[0]'")]),
    ("tasks", &[("Show every task, not only the first 20", "brokerctl tasks --all")]),
    ("daemons", &[("Find the --socket of a Python program's daemon", "brokerctl daemons")]),
    ("restart", &[("Upgrade, once the new brokerd is installed", "sudo brokerctl restart")]),
    (
        "top",
        &[(
            "Watch what has \"jobs\" in its name, longest first",
            "brokerctl top jobs --sort depth",
        )],
    ),
    (
        "metrics",
        &[
            ("Print them once", "brokerctl metrics"),
            ("Serve them on the loopback address", "brokerctl metrics --listen 9469"),
        ],
    ),
    (
        "bench",
        &[(
            "Measure two sizes with a daemon of its own",
            "brokerctl bench --private --size 64B,1MiB",
        )],
    ),
    ("completions", &[("Complete commands in this bash", "source <(brokerctl completions bash)")]),
    ("man", &[("Install them for yourself", "brokerctl man ~/.local/share/man")]),
];

pub fn add_to(brokerctl: Command) -> Command {
    EXAMPLES.iter().fold(brokerctl, |brokerctl, (path, examples)| {
        let lines: Vec<_> =
            examples.iter().map(|(purpose, line)| format!("  # {purpose}\n  {line}")).collect();
        add_at(brokerctl, path, format!("Examples:\n{}", lines.join("\n\n")))
    })
}

fn add_at(command: Command, path: &str, text: String) -> Command {
    if path.is_empty() {
        return command.after_help(text);
    }
    let (name, rest) = path.split_once(' ').unwrap_or((path, ""));
    // `mut_subcommand` would move the command to the end of its parent's list.
    let mut text = Some(text);
    command.mut_subcommands(|child| match text.take_if(|_| child.get_name() == name) {
        Some(text) => add_at(child, rest, text),
        None => child,
    })
}

#[cfg(test)]
mod tests {
    use clap::Command;

    /// The words that a line of shell gives to `brokerctl`.
    fn invocation(line: &str) -> Option<Vec<&str>> {
        let command = line[line.find("brokerctl ")?..].split(['|', '>', ')']).next()?;
        Some(command.split_whitespace().collect())
    }

    fn assert_has_examples(command: &Command, path: &[&str]) {
        let help = command.clone().render_help().to_string();
        let (_, examples) = help.split_once("Examples:").unwrap_or_default();
        let invocations: Vec<_> = examples.lines().filter_map(invocation).collect();
        assert!(!invocations.is_empty(), "the help of {path:?} has no example");
        for words in invocations {
            assert!(words.starts_with(path), "{words:?} is no example of {path:?}");
            crate::command().try_get_matches_from(&words).unwrap();
        }
        for child in command.get_subcommands() {
            assert_has_examples(child, &[path, &[child.get_name()]].concat());
        }
    }

    #[test]
    fn every_command_has_an_example_that_parses() {
        for command in crate::command().get_subcommands() {
            assert_has_examples(command, &["brokerctl", command.get_name()]);
        }
    }
}
