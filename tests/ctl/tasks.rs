use brokerd_client::{Ref, Resources, WorkerOptions};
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
fn actors_and_resources_show_in_the_listing_and_the_metrics() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let _member = client.worker_with(&WorkerOptions::new().pool("p").slots(0)).unwrap();
    client.provide("p", &Resources::new().with("db", 1.5), &[]).unwrap();
    let worker = client.become_actor("model").unwrap();
    let predict = client.actor("model").unwrap().method("predict");
    let _calls = [(); 3].map(|()| predict.submit("", &[]).unwrap());
    let _running = worker.next_task().unwrap();

    let report = daemon.run("tasks --json").json();
    let (actor, resource) = (&report["actors"][0], &report["resources"][0]);
    assert!(actor["state"] == "alive" && actor["mailbox"] == 2 && actor["running"] == 1, "{actor}");
    assert!(resource["name"] == "db" && resource["total"] == 1.5, "{resource}");
    mentions(daemon.run("tasks").ok(), &["MAILBOX", "model", "RESOURCE", "1.5"]);
    let samples = [
        r#"brokerd_actor_mailbox_calls{class="model",actor="model"} 2"#,
        r#"brokerd_resource_supply_units{pool="p",resource="db"} 1.5"#,
    ];
    mentions(daemon.run("metrics").ok(), &samples);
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
