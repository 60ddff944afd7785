//! Keeps docs/limits.md and docs/protocol.md true to the code.

use std::collections::BTreeMap;

use brokerd_protocol::reports::*;
use brokerd_protocol::tasks::{Fulfilment, Job, Value};
use brokerd_protocol::wire::{read_map, write_map};
use brokerd_protocol::{ErrorKind, Event, Request, Settings, calls, limits};
use serde::de::IgnoredAny;

const LIMITS: &str = include_str!("../../../docs/limits.md");
const PROTOCOL: &str = include_str!("../../../docs/protocol.md");

/// The cells of every row of the tables whose header starts with `header`.
fn rows<'a>(page: &'a str, header: &str) -> Vec<Vec<&'a str>> {
    let tables = page.split("\n\n").filter(|block| block.starts_with(header));
    let cells = |row: &'a str| row.split('|').skip(1).map(str::trim).collect();
    tables.flat_map(|table| table.lines().skip(2).map(cells)).collect()
}

/// The names in backticks.
fn names(cell: &str) -> Vec<&str> {
    let quoted = cell.split('`').skip(1).step_by(2);
    quoted.filter(|name| !name.starts_with('"')).map(|name| name.trim_end_matches('?')).collect()
}

fn quantity(text: &str) -> u64 {
    let (number, unit) = text.split_once(' ').unwrap_or((text, ""));
    let shift = BTreeMap::from([("", 0), ("s", 0), ("KiB", 10), ("MiB", 20), ("TiB", 40)])[unit];
    number.replace(',', "").parse::<u64>().unwrap() << shift
}

#[test]
fn every_limit_is_documented_with_its_value() {
    macro_rules! values {
        ($($name:ident),*) => { BTreeMap::from([$((stringify!($name), limits::$name as u64)),*]) };
    }
    let mut values = values! {
        MAX_BATCH, MAX_BUDGET_BYTES, MAX_CHUNK_BYTES, MAX_CLIENTS, MAX_CREDITS, MAX_FRAME_BYTES,
        MAX_HEADERS_BYTES, MAX_HELLO_BYTES, MAX_INLINE_BYTES, MAX_LIGHT_BYTES,
        MAX_MARKS, MAX_NAME_BYTES, MAX_NAMESPACES, MAX_PAGE_ROWS, MAX_PRODUCERS, MAX_QUEUES,
        MAX_REASON_BYTES, MAX_REPLY_BYTES, MAX_STOCKS, MAX_UNREAD_BYTES, MAX_WAITING_BYTES,
        MAX_WAITING_REQUESTS, MAX_WINDOW, MIN_BUDGET_BYTES, RING_BYTES, TURN_BYTES, WORDS,
        MAX_FUNCTIONS, MAX_SLOTS, CONGESTION_BYTES, MAX_DIRECT_RINGS, MAX_DIRECT_BYTES, DIRECT_SLOTS,
        PERMITS, MAX_RESOURCES, MAX_HISTORY
    };
    values.insert("HANDSHAKE_TIMEOUT", limits::HANDSHAKE_TIMEOUT.as_secs());
    values.insert("TURN_TIMEOUT", limits::TURN_TIMEOUT.as_secs());
    values.insert("NO_WORKER_TIMEOUT", limits::NO_WORKER_TIMEOUT.as_secs());
    assert_eq!(values.len(), include_str!("../src/limits.rs").matches("pub const").count());

    let rows = rows(LIMITS, "| Limit");
    let documented = rows.iter().map(|row| (names(row[0])[0], quantity(row[1])));
    assert_eq!(documented.collect::<BTreeMap<_, _>>(), values);
}

#[test]
fn every_limit_on_calls_is_documented_with_its_value() {
    macro_rules! values {
        ($($name:ident),*) => { BTreeMap::from([$((stringify!($name), calls::$name as u64)),*]) };
    }
    let mut values = values! {
        CALLER_ITEMS, MAX_ACCEPTS, MAX_HANDLERS, MAX_REQUEST_BATCH, MAX_SEQUENCES, MAX_SERVICES,
        MAX_TEXT_BYTES, STREAM_ITEMS
    };
    values.insert("HANDLER_WAIT", calls::HANDLER_WAIT.as_secs());
    values.insert("SEQUENCE_IDLE", calls::SEQUENCE_IDLE.as_secs());
    assert_eq!(values.len(), include_str!("../src/calls.rs").matches("pub const").count());

    let rows = rows(LIMITS, "| Constant");
    let documented = rows.iter().map(|row| (names(row[0])[0], quantity(row[1])));
    assert_eq!(documented.collect::<BTreeMap<_, _>>(), values);
}

/// A frame's name and fields, from the debug form of one whose fields are all defaults.
fn outline(frame: impl std::fmt::Debug) -> (String, Vec<String>) {
    let text = format!("{frame:#?}");
    let name = text.split(|letter: char| !letter.is_alphabetic()).next().unwrap().to_lowercase();
    let fields = || text.lines().filter_map(|line| Some(line.split_once(": ")?.0));
    let depth = |field: &str| field.len() - field.trim_start().len();
    let outermost = fields().filter(|field| Some(depth(field)) == fields().map(depth).min());
    (name, outermost.map(|field| field.trim().into()).collect())
}

fn documented_frames(header: &str) -> BTreeMap<u8, (String, Vec<String>)> {
    let frame = |row: &Vec<&str>| {
        let fields = names(row[2]).into_iter().map(Into::into).collect();
        (row[0].parse().unwrap(), (names(row[1])[0].replace('_', ""), fields))
    };
    rows(PROTOCOL, header).iter().map(frame).collect()
}

#[test]
fn every_public_request_is_documented_with_its_fields() {
    let request = |opcode| Some((opcode, outline(Request::decode(&[0x92, opcode, 1]).1.ok()?)));
    let mut requests: BTreeMap<_, _> = (0..128).filter_map(request).collect();
    requests.retain(|_, (name, _)| {
        !["pin", "took", "closedirect", "moved", "crowded"].contains(&name.as_str())
    });
    requests.values_mut().for_each(|(_, fields)| {
        fields.retain(|field| !["ticket", "or_direct"].contains(&field.as_str()))
    });
    assert_eq!(documented_frames("| Opcode | Request"), requests);
}

#[test]
fn every_public_event_is_documented_with_its_fields() {
    let event = |opcode| Some((opcode, outline(Event::decode(&[0x92, opcode, 1]).ok()?.1)));
    let mut events: BTreeMap<_, _> = (0..128).filter_map(event).collect();
    events.retain(|_, (name, _)| {
        !["offered", "closed", "credit", "spare", "direct", "warning", "budget"].contains(&&**name)
    });
    assert_eq!(documented_frames("| Opcode | Event"), events);
}

#[test]
fn the_fields_of_posts_and_settings_are_documented() {
    let column = |header, at: usize| -> Vec<_> {
        rows(PROTOCOL, header).iter().map(|row| names(row[at])[0]).collect()
    };
    assert_eq!(column("| Index", 1), outline(brokerd_protocol::Post::default()).1);
    let (mut documented, mut settings) = (column("| Setting", 0), outline(Settings::new()).1);
    documented.sort_unstable();
    settings.sort_unstable();
    assert_eq!(documented, settings);
}

#[test]
fn the_fields_of_values_and_jobs_are_documented() {
    let rows = rows(PROTOCOL, "| Array");
    for (name, fields) in
        [outline(Value::default()), outline(Fulfilment::default()), outline(Job::default())]
    {
        assert_eq!(names(rows.iter().find(|row| row[0] == name).unwrap()[1]), fields);
    }
}

#[test]
fn every_key_of_a_report_is_documented() {
    fn check(name: &str, report: impl serde::Serialize) {
        let mut map = Vec::new();
        write_map(&report, &mut map);
        let keys: BTreeMap<String, IgnoredAny> = read_map(&mut map.as_slice()).unwrap();
        let rows = rows(PROTOCOL, "| Map");
        let mut documented = names(rows.iter().find(|row| row[0] == name).unwrap()[1]);
        documented.sort_unstable();
        assert_eq!(documented, keys.into_keys().collect::<Vec<_>>());
    }
    check("status", Status::default());
    check("arena", ArenaInfo::default());
    check("queue", QueueInfo::default());
    check("service", ServiceInfo::default());
    check("timings", brokerd_protocol::Timings::default());
    check("totals", Totals::default());
    check("client", ClientInfo::default());
    check("object", ObjectInfo::default());
    check("scheduler", SchedulerInfo::default());
    check("task totals", TaskTotals::default());
    check("function", FunctionInfo::default());
    check("worker", WorkerInfo::default());
    check("task", TaskInfo::default());
}

#[test]
fn every_error_code_is_documented() {
    let declarations = include_str!("../src/error.rs").lines();
    let codes: Vec<_> =
        declarations.filter_map(|it| it.split_once(" = \"")?.1.strip_suffix("\",")).collect();
    assert!(codes.contains(&ErrorKind::Other.code()));
    let section = PROTOCOL.split("\n## ").find(|section| section.starts_with("Errors")).unwrap();
    for code in codes {
        assert!(names(section).contains(&code), "{code} is not documented");
    }
}
