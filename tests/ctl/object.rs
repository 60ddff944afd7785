use crate::harness::{Running, closed_pipe, pattern};
use crate::support::{Daemon, wait_until};

#[test]
fn an_object_outlives_its_put_and_goes_with_its_name() {
    let daemon = Daemon::start();
    for size in [0, 5, 513, (9 << 20) + 1] {
        daemon.file("data", pattern(size));
        let handle = daemon.run("object put filed data").ok();
        let piped = daemon.pipe(pattern(size), "object put piped --json").json();
        assert!(piped["name"] == "piped" && piped["bytes"] == size, "{piped}");
        for object in ["filed", "piped", &handle, &format!("--handle {handle}")] {
            assert!(daemon.run(&format!("object get {object}")).bytes() == pattern(size));
        }
        assert!(*daemon.client().named("filed").unwrap().get().unwrap() == pattern(size));

        daemon.run("object delete filed typo").exits(1, &["\"typo\""]);
        daemon.run(&format!("object delete --handle {handle}")).ok();
        daemon.run("object delete piped piped").ok();
        daemon.run("object get filed").exits(1, &["\"filed\"", "object list"]);
        wait_until("it is freed", || daemon.client().objects().unwrap().is_empty());
        daemon.run(&format!("object get {handle}")).exits(1, &[handle.trim(), "freed"]);
    }
    daemon.assert_drains();
}

#[test]
fn a_name_is_replaced_only_on_request_and_by_a_whole_value() {
    let daemon = Daemon::without_spilling("4MiB");
    let old = pattern(5 << 19);
    daemon.pipe(&old, "object put x").ok();
    daemon.pipe("new", "object put x").exits(2, &["\"x\"", "--replace"]);
    daemon.file("huge", pattern(5 << 20));
    daemon.run("object put x huge --replace").exits(2, &["5242880 bytes", "--arena-size"]);
    daemon.run("object put x missing --replace").exits(2, &["missing"]);
    daemon.pipe(&old, "object put x --replace --timeout 0").exits(1, &[]);
    assert!(daemon.run("object get x").bytes() == old);
    let holders = daemon.run("memory --json").json()["holders"].take();
    let name = holders.as_array().unwrap().iter().find(|it| it["kind"] == "object").unwrap();
    assert!(name["name"] == "x" && name["bytes"] == old.len(), "{name}");
    Running::writing_to(&mut daemon.ctl("object get x"), closed_pipe())
        .finish()
        .exits(2, &["write"]);

    let held = daemon.client().named("x").unwrap();
    daemon.pipe("new", "object put x --replace").ok();
    assert_eq!(daemon.run("object get x --json").json()["text"], "new");
    assert!(*held.get().unwrap() == old);
}

#[test]
fn get_waits_for_a_promise_and_reports_a_failure() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let [kept, broken] = ["kept", "broken"].map(|name| {
        let promise = client.promise().unwrap();
        promise.reference().set_name(name).unwrap();
        promise
    });
    daemon.run("object get kept --timeout 0").exits(1, &["promised"]);
    let waiting = Running::start(&mut daemon.ctl("object get kept"));
    wait_until("it waits", || client.clients().unwrap().iter().any(|it| it.waiting > 0));
    kept.fulfil("at last").unwrap();
    assert_eq!(waiting.finish().ok(), "at last");
    broken.fail("no \x1b[2Jluck").unwrap();
    daemon.run("object get broken").exits(2, &["no \\u{1b}[2Jluck"]);
}

#[test]
fn objects_without_names_go_by_their_handles() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let (block, value) = (client.put_object("block").unwrap(), client.put("value").unwrap());
    let handle = value.handle();
    assert_eq!(daemon.run(&format!("object get {}", block.handle())).ok(), "block");
    assert_eq!(daemon.run(&format!("object get {handle}")).ok(), "value");
    daemon.run(&format!("object delete --handle {handle}")).exits(2, &["no name"]);
    daemon.run("object get --handle seven").exits(2, &["\"seven\"", "no handle"]);

    daemon.pipe("named", &format!("object put {handle}")).ok();
    assert_eq!(daemon.run(&format!("object get {handle}")).ok(), "named");
    assert_eq!(daemon.run(&format!("object get --handle {handle}")).ok(), "value");
    let list = |words| daemon.run(words).json().as_array().unwrap().clone();
    let all = list("object list --all --json");
    assert!(all.len() == 2 && all[1]["handle"] == handle.0 && all[1]["holds"] == 1, "{all:?}");
    let named = list("object list --json");
    assert!(named.len() == 1 && named[0]["name"] == handle.to_string(), "{named:?}");

    let packed = client.put_value(&[1, 2]).unwrap();
    daemon.run(&format!("object get {}", packed.handle())).exits(0, &["serialized"]);
}
