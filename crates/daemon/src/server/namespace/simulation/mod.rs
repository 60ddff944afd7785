//! A namespace that dies at every step of its journal's order, beside one that never does.
//!
//! A [`Tape`] is played on a [stage], into a real namespace with its journal, rings and words. The
//! first run is the reference. Run `n` after that dies at the `n`th crash point of every move, so
//! that each point is died at once. Its state after each death, and all that each client reads and
//! takes, must be as in the reference.

mod fixture;
mod machine;
mod remote;
mod script;
mod stage;

use std::cell::Cell;
use std::time::Duration;

use brokerd_protocol::shared::permit;
use brokerd_protocol::{Event, Request, Settings, Ticket};

use self::machine::Machine;
use self::script::Script;
use self::stage::Stage;
use super::Step;
use brokerd_core::simulation::{Dice, Move, Tape, seeds};
use brokerd_core::simulation::{
    record_actors, record_calls, record_direct_rings, record_durable, record_queues,
    record_spilling,
};
use brokerd_core::{ClientId, Time};

thread_local! {
    /// The time on this thread, in place of the machine's.
    pub static CLOCK: Cell<Option<Time>> = const { Cell::new(None) };
}

const QUICK_SEEDS: u64 = 1;
const ACTIONS_PER_RUN: usize = 150;

/// A move of the tape, or something that must make no difference to it.
enum Act<'a> {
    Play(&'a Move),
    Snapshot,
}

fn acts(tape: &Tape, snapshot_odds: u64) -> Vec<Act<'_>> {
    let (mut dice, mut acts) = (Dice::new(tape.seed), Vec::new());
    for next in &tape.moves {
        acts.push(Act::Play(next));
        if dice.one_in(snapshot_odds) {
            acts.push(Act::Snapshot);
        }
    }
    acts
}

fn perform(stage: &mut Stage, act: &Act<'_>) {
    match act {
        Act::Play(next) => stage.play(next),
        Act::Snapshot => stage.machine.insist(|it| it.snapshot().unwrap()),
    }
}

fn begin(tape: &Tape) -> Stage {
    CLOCK.set(Some(tape.start));
    Stage::new(Machine::new(tape))
}

/// Dies at every crash point of `tape`, with a snapshot after one move in `snapshot_odds`.
fn check(tape: &Tape, snapshot_odds: u64) {
    let acts = acts(tape, snapshot_odds);
    let (mut reference, mut states) = (begin(tape), Vec::new());
    for act in &acts {
        if let Act::Play(next) = act {
            reference.play(next);
        }
        let namespace = reference.machine.namespace();
        let is_lost = |&client: &ClientId| namespace.session(client).link.is_lost;
        assert!(!namespace.clients().iter().any(is_lost), "a restart has cut a client off");
        states.push(reference.state());
    }
    assert!(reference.state() == tape.end, "the namespace has strayed from the tape");

    // A run need not go beyond the last act at which the run before it died.
    let (mut len, mut deaths, mut in_recovery) = (acts.len(), 0, 0);
    for point in 0.. {
        let (mut stage, mut last_death) = (begin(tape), None);
        for (index, act) in acts[..len].iter().enumerate() {
            stage.machine.fuse = Some(point);
            perform(&mut stage, act);
            if stage.machine.fuse.is_none() {
                last_death = Some(index);
                assert!(stage.state() == states[index], "point {point} of act {index} matters");
            }
        }
        compare(&stage, &reference, len == acts.len(), point);
        deaths += stage.machine.deaths;
        in_recovery += stage.machine.deaths_in_recovery;
        let Some(last_death) = last_death else { break };
        len = len.min(last_death + 20);
    }
    println!("{} acts, {deaths} deaths, and {in_recovery} more in recovery", acts.len());
    assert!(deaths > acts.len() && in_recovery > 0, "there were too few deaths");
}

/// A crash cuts off the clients on the plain socket, and costs the others nothing.
fn compare(stage: &Stage, reference: &Stage, is_whole: bool, point: usize) {
    assert!(reference.takes.starts_with(&stage.takes), "point {point} changes who wins a ticket");
    assert!(
        reference.tries.starts_with(&stage.tries),
        "point {point} changes what a direct ring gives"
    );
    for (client, remote) in &stage.remotes {
        let (heard, expected) = (&remote.heard, &reference.remotes[client].heard);
        if let Some(at) = (0..heard.len()).find(|&at| Some(&heard[at]) != expected.get(at)) {
            let [heard, expected] = [heard, expected].map(|all| {
                format!("{:?}", all.get(at).map(|(frame, block)| (block, Event::decode(frame))))
            });
            panic!("after point {point}, {client:?} reads\n{heard:.600}\nand not\n{expected:.600}");
        }
        let has_crashed = stage.machine.deaths > 0;
        if is_whole && (remote.region.is_some() || !has_crashed) {
            assert_eq!(heard.len(), expected.len(), "after point {point}, {client:?} reads less");
            assert_eq!(remote.has_hung_up, reference.remotes[client].has_hung_up);
        }
    }
}

fn check_recorded(record: fn(u64, usize) -> Tape) {
    let tapes = seeds(QUICK_SEEDS).map(|seed| record(seed, ACTIONS_PER_RUN));
    // Congestion would lead a recording astray. It has a tape of its own.
    let mut tapes = tapes.filter(|tape| !tape.may_congest).peekable();
    assert!(tapes.peek().is_some(), "every tape may congest, so none is checked; use other seeds");
    for tape in tapes {
        println!("BROKERD_SIM_SEEDS={}", tape.seed);
        check(&tape, [5, 15, 40][tape.seed as usize % 3]);
    }
}

#[test]
fn queues_references_and_tasks_survive_a_death_at_every_point() {
    check_recorded(record_queues);
}

#[test]
#[ignore = "for long runs: one scripted direct ring is in the quick ones"]
fn direct_rings_survive_a_death_at_every_point() {
    check_recorded(record_direct_rings);
}

#[test]
fn spilling_survives_a_death_at_every_point() {
    check_recorded(|seed, actions| record_spilling(seed, actions / 2));
}

#[test]
fn actors_survive_a_death_at_every_point() {
    check_recorded(record_actors);
}

#[test]
fn calls_survive_a_death_at_every_point() {
    check_recorded(record_calls);
}

#[test]
fn durable_queues_survive_a_death_at_every_point() {
    check_recorded(record_durable);
}

#[test]
fn a_congested_client_survives_a_death_at_every_point() {
    let tape = script::congestion();
    check(&tape, 4);
    check(&tape, u64::MAX);
}

#[test]
fn a_direct_ring_survives_a_death_at_every_point() {
    let tape = script::direct();
    check(&tape, 4);
    check(&tape, u64::MAX);
}

#[test]
fn a_replay_does_not_depend_on_what_the_arena_holds_by_then() {
    check(&script::overwritten_block(), u64::MAX);
}

#[test]
fn a_snapshot_does_not_change_which_waiters_are_remembered() {
    check(&script::stale_waiters(), 1);
}

#[test]
fn a_crash_cuts_off_a_client_on_the_plain_socket() {
    let mut script = Script::new();
    let [plain, ringed] = [false, true].map(|rings| script.connect("client", rings));
    script.stage.machine.succeed([]);
    script.ask(ringed, Request::Status {});
    assert!(script.stage.remotes[&plain].has_hung_up);
    assert!(script.stage.machine.namespace().session(plain).link.is_lost);
}

/// A client has a timed put waiting, and a request in its ring that the daemon has not read.
fn about_to_leave_rings(permit: Ticket) -> (Script, ClientId) {
    let mut script = Script::new();
    let client = script.connect("client", true);
    let queue = script.open(client, "q", Settings::new().max_items(1));
    script.put(client, queue, script::post(b"in"));
    let (post, timeout, ticket) = (script::post(b"waits"), Some(Duration::MAX), Some(permit));
    script.ask(client, Request::Put { queue, post, timeout, ticket, or_direct: false });
    let mut frame = script.now.0.to_le_bytes().to_vec();
    Request::Topic { name: "unread", history: 0 }.encode(100, &mut frame);
    script.stage.remotes.get_mut(&client).unwrap().write(&frame);
    (script, client)
}

#[test]
fn leaving_the_rings_survives_a_death_at_every_point() {
    let (permit, mut reference) = (Ticket::new(permit::WORDS.start, 0), None);
    for point in (0..).map(|n: usize| n.checked_sub(1)) {
        let (Script { mut stage, now, .. }, client) = about_to_leave_rings(permit);
        stage.machine.fuse = point;
        while stage.machine.namespace().clients_with_rings() > 0 {
            stage.machine.attempt(|namespace| assert!(namespace.leave_rings(now).is_empty()));
        }
        stage.machine.fuse = None;
        stage.play(&Move::HandOver(now));
        assert!(*reference.get_or_insert_with(|| stage.state()) == stage.state(), "at {point:?}");
        // Only a second death, of a daemon that has finished the move, may cut the client off.
        let is_lost = stage.machine.namespace().session(client).link.is_lost;
        assert!(!is_lost || stage.machine.deaths_in_recovery > 0, "at {point:?}");
        let word = stage.remotes[&client].region.as_ref().unwrap().word(permit.index());
        assert!(permit::withdraw(word, permit).await_sync, "the put could still be withdrawn");
        if point.is_some() && stage.machine.deaths == 0 {
            return assert!(point > Some(3), "there were too few deaths");
        }
    }
}

#[test]
fn a_replay_that_panics_lets_the_clients_go_and_is_not_tried_again() {
    let mut script = Script::new();
    let [client, gone] = ["client", "gone"].map(|name| script.connect(name, true));
    script.open(client, "q", Settings::new());
    script.play(Move::HangUp(gone));
    let Stage { machine, remotes, arena, .. } = &mut script.stage;
    // No broker lives through this step.
    machine.namespace().note(&Step::Relieve { client: gone });

    machine.succeed([]);
    assert!(machine.namespace.is_none());
    let remote = remotes.get_mut(&client).unwrap();
    remote.listen(arena);
    assert!(remote.has_hung_up);
    let manager = machine.manager();
    assert!(manager.fd_store().unwrap().parts_in(&manager.files).is_empty(), "it is still kept");
}
