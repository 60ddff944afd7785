//! What the kernel knows about a process.

use std::fs;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, waitid};

use super::{Process, wait_until};

impl Process {
    fn stat(&self) -> Vec<String> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0.id())).unwrap();
        stat.rsplit_once(')').unwrap().1.split_whitespace().map(Into::into).collect()
    }

    /// The processor time that it has used, in hundredths of a second.
    pub fn ticks(&self) -> u64 {
        self.stat()[11..13].iter().map(|ticks| ticks.parse::<u64>().unwrap()).sum()
    }

    /// The most memory that it has had resident.
    pub fn peak_bytes(&self) -> usize {
        self.memory("VmHWM:")
    }

    pub fn resident_bytes(&self) -> usize {
        self.memory("VmRSS:")
    }

    fn memory(&self, field: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let kib = status.split_once(field).unwrap().1.split_whitespace().next();
        kib.unwrap().parse::<usize>().unwrap() * 1024
    }

    pub fn pause(&self) {
        self.signal(Signal::STOP);
        // Its other threads go on until one has taken the signal.
        let pid = Pid::from_child(&self.0);
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        wait_until("all its threads have stopped", || {
            waitid(WaitId::Pid(pid), options).unwrap().is_some()
        });
    }
}
