//! The shared library against its header, and the header against the ABI that has been released.
//!
//! python/tests/test_c.py has the tests that compile programs.

use std::collections::BTreeSet;
use std::env;
use std::process::Command;

const HEADER: &str = include_str!("../include/brokerd.h");

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// What a tool says of the shared library, which cargo builds beside this test.
fn inspect(tool: &str, options: &[&str]) -> String {
    let library = env::current_exe().unwrap().with_file_name("libbrokerd_c.so");
    output(Command::new(tool).args(options).arg(library).env("LC_ALL", "C"))
}

/// The header's constants, statuses, structs and functions, one a line and without comments.
fn declarations() -> Vec<String> {
    let (_, code) = HEADER.split_once("#include").unwrap();
    let (mut found, mut open) = (Vec::new(), Vec::new());
    for line in code.lines().map(str::trim).filter(|it| !it.is_empty() && !it.starts_with('/')) {
        if line.starts_with("BROKERD_") || line.starts_with("#define BROKERD_") {
            found.push(line.to_owned());
        } else if line.starts_with('#') {
            continue;
        } else if !open.is_empty() || line.starts_with("typedef ") || line.contains('(') {
            open.push(line);
            if line.ends_with(';') && open[0].ends_with('{') == line.starts_with('}') {
                found.push(std::mem::take(&mut open).join(" "));
            }
        }
    }
    found
}

#[test]
fn the_header_is_made_of_the_present_sources() {
    output(Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/generate-header")).arg("--check"));
}

#[test]
fn the_abi_is_the_recorded_one() {
    let now = declarations();
    if env::var_os("BROKERD_RECORD_ABI").is_some() {
        return std::fs::write("abi.txt", now.join("\n") + "\n").unwrap();
    }
    let recorded = std::fs::read_to_string("abi.txt").unwrap();
    let (recorded, now): (BTreeSet<_>, BTreeSet<_>) =
        (recorded.lines().collect(), now.iter().map(String::as_str).collect());
    assert!(
        recorded == now,
        "the ABI has changed.\nGone: {:#?}\nNew: {:#?}\nAnything but new declarations, or fields at \
         the end of a struct with a struct_size, needs a new soname in build.rs. To record the \
         change, run this test with BROKERD_RECORD_ABI=1.",
        recorded.difference(&now),
        now.difference(&recorded),
    );
}

#[test]
fn the_library_exports_the_functions_of_the_header_and_nothing_else() {
    let declarations = declarations();
    let declared: BTreeSet<_> = declarations
        .iter()
        .filter_map(|it| it.split_once('(')?.0.rsplit([' ', '*']).next())
        .collect();
    let symbols = inspect("nm", &["--dynamic", "--defined-only"]);
    let exported: BTreeSet<_> = symbols.lines().filter_map(|it| it.rsplit(' ').next()).collect();
    assert_eq!(exported, declared);
    assert!(exported.iter().all(|name| name.starts_with("brokerd_")));
}

#[test]
fn the_library_has_its_soname_and_is_never_unloaded() {
    let section = inspect("readelf", &["--dynamic"]);
    assert!(section.contains("[libbrokerd.so.0]") && section.contains("NODELETE"), "{section}");
}
