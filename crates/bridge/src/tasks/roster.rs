//! The workers that one route has enlisted, and their slots.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use brokerd_client::{Client, Result, Worker, WorkerOptions};

/// The daemon's limit for one worker.
const MAX_SLOTS: u64 = 1024;

#[derive(Default)]
pub struct Roster {
    members: RefCell<Vec<Weak<Member>>>,
    pauses: Cell<usize>,
}

/// It stays enlisted while one of its tasks lives, so each of those holds it.
pub struct Member {
    pub worker: Worker,
    pub functions: Vec<String>,
    slots: Cell<u64>,
    /// Its tasks that run on this machine, and so take no worker of the other.
    kept: Cell<u64>,
}

/// While one exists, the route's workers get no tasks.
pub struct Pause<'a>(&'a Roster);

/// Makes up for the slot of a task that runs on this machine.
pub struct ExtraSlot<'a>(&'a Roster, &'a Member);

impl Roster {
    /// A worker without slots yet.
    pub fn enlist(&self, client: &Client, functions: Vec<String>) -> Result<Rc<Member>> {
        let options = WorkerOptions::new().slots(0);
        let options = functions.iter().fold(options, |options, name| options.function(name));
        let worker = client.worker_with(&options)?;
        let member = Rc::new(Member { worker, functions, slots: Cell::new(0), kept: Cell::new(0) });
        let mut members = self.members.borrow_mut();
        members.retain(|member| member.strong_count() > 0);
        members.push(Rc::downgrade(&member));
        Ok(member)
    }

    pub fn set_slots(&self, member: &Member, slots: u64) {
        member.slots.set(slots);
        self.tell_daemon(member);
    }

    /// How many of a function's workers are this route's.
    pub fn count(&self, function: &str) -> u64 {
        let has_it = |member: &&Rc<Member>| member.functions.iter().any(|it| it == function);
        self.members().iter().filter(has_it).count() as u64
    }

    pub fn pause(&self) -> Pause<'_> {
        self.set_pauses(self.pauses.get() + 1);
        Pause(self)
    }

    pub fn add_slot<'a>(&'a self, member: &'a Member) -> ExtraSlot<'a> {
        member.kept.set(member.kept.get() + 1);
        self.tell_daemon(member);
        ExtraSlot(self, member)
    }

    fn set_pauses(&self, pauses: usize) {
        self.pauses.set(pauses);
        self.members().iter().for_each(|member| self.tell_daemon(member));
    }

    fn members(&self) -> Vec<Rc<Member>> {
        self.members.borrow().iter().filter_map(Weak::upgrade).collect()
    }

    fn tell_daemon(&self, member: &Member) {
        let slots = if self.pauses.get() == 0 {
            member.slots.get().saturating_add(member.kept.get())
        } else {
            0
        };
        // If the connection has ended, the wait for the next task says so.
        let _ = member.worker.set_slots(slots.min(MAX_SLOTS) as u32);
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.set_pauses(self.0.pauses.get() - 1);
    }
}

impl Drop for ExtraSlot<'_> {
    fn drop(&mut self) {
        self.1.kept.set(self.1.kept.get() - 1);
        self.0.tell_daemon(self.1);
    }
}
