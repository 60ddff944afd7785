//! The compiler lets modules of one crate use each other in any direction. This does not.

use std::fs;
use std::path::Path;

/// From the bottom up.
const PARTS: [&str; 7] =
    ["clients", "objects", "queues", "calls", "scheduler", "collector", "broker"];

fn sources(path: &Path) -> Vec<(String, String)> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => {
            let path = path.with_extension("rs");
            vec![(path.display().to_string(), fs::read_to_string(path).unwrap())]
        }
    }
}

/// The words of what follows a `crate::`: one name, or a list in braces.
fn named_at_the_root(rest: &str) -> Vec<&str> {
    let mut words =
        rest.split(';').next().unwrap().split(|it: char| !it.is_alphanumeric() && it != '_');
    if rest.starts_with('{') { words.collect() } else { words.next().into_iter().collect() }
}

#[test]
fn no_part_names_one_above_it() {
    for (level, part) in PARTS.iter().enumerate() {
        for (path, text) in sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(part)) {
            for above in &PARTS[level + 1..] {
                let mut paths = text.split("crate::").skip(1).map(named_at_the_root);
                assert!(!paths.any(|names| names.contains(above)), "{path} uses {above}");
            }
            assert!(*part == "broker" || !text.contains("Broker"), "{path} uses the broker");
        }
    }
}
