use brokerd_client::Ref;
use serde_json::json;

use crate::support::{Daemon, mentions};

#[test]
fn tasks_show_their_states_and_what_they_wait_for() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let (worker, add) = (client.worker(&["add"]).unwrap(), client.function("add"));
    let running = add.submit("", &[]).unwrap();
    let _task = worker.next_task().unwrap();
    let promise = client.promise().unwrap();
    let alias = promise.reference();
    promise.alias(&running).unwrap();
    let waiting = add.submit("", std::slice::from_ref(&alias)).unwrap();
    let queued = add.submit("", &[]).unwrap();

    let report = daemon.run("tasks --json").json();
    assert_eq!(report["functions"], json!([{"name": "add", "pool": null, "workers": 1}]));
    assert_eq!(report["workers"][0]["pid"], std::process::id());
    let expected = [("running", &running), ("queued", &queued), ("waiting", &waiting)];
    for (at, (state, result)) in expected.into_iter().enumerate() {
        let task = &report["tasks"][at];
        assert!(task["state"] == state && task["handle"] == result.handle().0, "{task}");
        assert_eq!(report[state], 1);
    }
    assert_eq!(report["tasks"][2]["waits_for"], json!([alias.handle()]));
    let objects = report["objects"].as_array().unwrap();
    let object = objects.iter().find(|it| it["handle"] == alias.handle().0).unwrap();
    assert_eq!(object["alias"], running.handle().0);
    assert!(object["holds"] == 2 && object["clients"] == 1, "{object}");

    let text = daemon.run("tasks").ok();
    let ends_with = |first: &Ref, last: &str| {
        let start = format!("{} ", first.handle());
        text.lines().any(|line| line.trim_start().starts_with(&start) && line.ends_with(last))
    };
    assert!(ends_with(&waiting, &format!(" {}", alias.handle())), "{text}");
    assert!(ends_with(&queued, "a free worker"), "{text}");
    assert!(ends_with(&alias, &format!(" {}", running.handle())), "{text}");
}

#[test]
fn a_long_listing_is_cut_only_in_text() {
    let daemon = Daemon::start();
    let client = daemon.client();
    assert!(!daemon.run("tasks").ok().contains("TASK"));
    let (worker, function) = (client.worker(&["idle"]).unwrap(), client.function("idle"));
    worker.set_slots(0).unwrap();
    let _results: Vec<_> = (0..300).map(|_| function.submit("", &[]).unwrap()).collect();
    mentions(daemon.run("tasks").ok(), &["and 280 more", "a worker that has the function"]);
    assert_eq!(daemon.run("tasks --all").ok().matches("a worker that has").count(), 300);
    assert_eq!(daemon.run("tasks --json").json()["tasks"].as_array().unwrap().len(), 300);
}
