//! A client that scribbles on a direct ring while the daemon and other clients use it. Nobody may
//! panic, loop or read beyond a cell, and the next opening of the place must be sound.
#![no_main]

#[path = "../../crates/protocol/tests/scribbling/mod.rs"]
mod scribbling;

libfuzzer_sys::fuzz_target!(|script: &[u8]| scribbling::play(script));
