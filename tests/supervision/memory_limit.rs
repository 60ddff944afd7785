//! The default budget keeps a daemon and its recovery within a real memory limit.

use brokerd_client::{Envelope, Order};

use crate::kit::*;

const LIMIT: usize = 512 << 20;

/// A memory cgroup below this process's own.
struct Group(PathBuf);

impl Group {
    fn new() -> Self {
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap();
        let of = |marker| groups.lines().find_map(|line| line.split_once(marker).map(|it| it.1));
        let (parent, limit) = match of(":memory:") {
            Some(own) => (format!("/sys/fs/cgroup/memory{own}"), "memory.limit_in_bytes"),
            None => (format!("/sys/fs/cgroup{}", of("0::").unwrap()), "memory.max"),
        };
        let path = PathBuf::from(format!("{parent}/brokerd-test-{}", std::process::id()));
        fs::create_dir(&path).unwrap();
        let group = Self(path);
        fs::write(group.0.join(limit), LIMIT.to_string()).unwrap();
        group
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        wait_until("the group is empty", || fs::remove_dir(&self.0).is_ok());
    }
}

#[test]
#[ignore = "it needs the right to make a memory cgroup, and a release build"]
fn a_full_queue_of_small_messages_outlasts_steady_use_and_a_crash() {
    let payload = |number: usize| [&number.to_le_bytes()[..], &[0; 492]].concat();
    for (order, config) in
        [(Order::Fifo, ""), (Order::Fifo, "spill_size = 0"), (Order::Priority, "")]
    {
        let group = Group::new();
        let join = format!("echo $$ > '{}/cgroup.procs' && exec \"$@\"", group.0.display());
        let daemon = Daemon::supervised_with(&["sh", "-c", &join, "sh"], config);
        let client = daemon.client();
        let (queue, first) =
            (client.queue_with("q", &Settings::new().order(order)).unwrap(), loop_pid(&client));
        // In a priority queue, each goes before the last.
        let put = |number: usize| {
            let item = Envelope::new().priority(-(number as i64)).wrap(payload(number));
            queue.put_timeout(item, Duration::from_secs(2))
        };
        let len = (0..3 * LIMIT / 500).take_while(|&number| put(number).is_ok()).count();
        println!("{order} with {config:?}: {len} messages");
        for number in len..len + 1_000_000 {
            queue.get().unwrap();
            put(number).unwrap();
        }
        assert_eq!(loop_pid(&client), first, "the kernel has killed the daemon");
        crash(&client);
        let (second, oldest) =
            (loop_pid(&client), if order == Order::Fifo { 1_000_000 } else { len + 999_999 });
        assert_eq!(
            (queue.len().unwrap(), queue.get().unwrap().to_vec()),
            (len as u64, payload(oldest))
        );
        assert_eq!(loop_pid(&client), second);
    }
}
