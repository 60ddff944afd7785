use std::fs;
use std::path::Path;
use std::process::Command;

use crate::harness::{BROKERCTL, Finished, Running, pattern};

fn transfer(path: &Path) -> Finished {
    let example = Path::new(BROKERCTL).with_file_name("examples/transfer");
    assert!(example.exists(), "run `cargo build --examples` first");
    Running::start(Command::new(example).arg(path)).finish()
}

#[test]
fn the_example_moves_and_verifies_a_directory() {
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir(directory.path().join("b")).unwrap();
    let files = [("a", pattern(100)), ("b/empty", Vec::new()), ("b/large", pattern(10_000_000))];
    for (name, contents) in &files {
        fs::write(directory.path().join(name), contents).unwrap();
    }
    let checksum = crc32fast::hash(&files.map(|(_, contents)| contents).concat());

    let output = transfer(directory.path()).ok();
    let verified = format!("Verified 10000100 bytes with CRC-32 {checksum:08x}");
    assert!(output.contains("3 files") && output.contains(&verified), "{output}");
    assert!(output.contains("GB/s"), "{output}");
    transfer(&directory.path().join("missing")).exits(1, &["missing"]);
}
