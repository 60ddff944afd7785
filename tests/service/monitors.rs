//! Monitors see every report, and neither messages nor the arena.

use crate::kit::*;

#[test]
fn a_monitor_sees_the_reports_and_nothing_else() {
    if lacks_root() {
        return;
    }
    let daemon = Daemon::with_config(&format!(
        "[namespaces.default]\nmonitors = [{BOB}]\nmonitor_groups = [{TEAM}]"
    ));
    let member = daemon.client();
    member.queue("jobs").unwrap().put(b"secret").unwrap();
    let (value, object) = (member.put(b"secret").unwrap(), member.put_object([7; KIB]).unwrap());
    value.set_name("value").unwrap();
    for (uid, groups) in [(BOB, &[][..]), (CAROL, &[TEAM])] {
        let monitor = daemon.join_as(uid, groups, "default").unwrap();
        let queue = monitor.existing_queue("jobs").unwrap();
        assert!(queue.info().unwrap().ready == 1 && monitor.queues().unwrap().len() == 1);
        monitor.status().and(monitor.clients()).and(monitor.scheduler_info()).unwrap();
        mentions(fails(Denied, queue.try_get()), &["monitor", &uid.to_string()]);
        fails(Denied, queue.peek(1));
        fails(Denied, queue.put(b""));
        fails(Denied, queue.pause());
        fails(Denied, monitor.copy_queues(&[queue]));
        fails(Denied, monitor.queue("new"));
        fails(Denied, monitor.topic("news"));
        fails(Denied, monitor.named("value"));
        fails(Denied, monitor.object(object.handle()));
    }
    let subscription = member.topic("news").unwrap().subscribe(&Default::default()).unwrap();
    fails(
        Denied,
        daemon.join_as(BOB, &[], "default").unwrap().queue_by_handle(subscription.handle()),
    );
    let (_, files) = as_user(BOB, &[], || daemon.greet("default"));
    assert!(files.iter().all(|file| rustix::fs::fstat(file).unwrap().st_size <= 1));
}
