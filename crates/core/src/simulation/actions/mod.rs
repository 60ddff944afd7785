//! Everything that can happen in a run, by family.

mod consuming;
mod direct;
mod keeping;
mod lives;
mod managing;
mod nonsense;
mod operating;
mod producing;
mod spilling;
mod storing;
mod working;

pub use self::producing::take_put_ticket;
use super::actor::Life;
use super::dice::Dice;
use super::world::World;
use crate::ClientId;

/// Something that a running client does, or that happens beside it. `None` if it cannot now.
type Action = fn(&mut World, ClientId) -> Option<()>;

/// Actions with their weights.
type Family = &'static [(u64, Action)];

pub const FAMILIES: &[Family] = &[
    lives::ALL,
    managing::ALL,
    producing::ALL,
    consuming::ALL,
    nonsense::ALL,
    storing::ALL,
    working::ALL,
    direct::ALL,
];

/// One run's mix. Leaving some actions out and favouring others reaches states that an even mix
/// never builds up to.
pub struct Menu {
    actions: Vec<Action>,
    clients: usize,
}

impl Menu {
    pub fn new(dice: &mut Dice) -> Self {
        let mut actions = Vec::new();
        for &(weight, action) in FAMILIES.iter().copied().flatten() {
            actions.extend((0..weight * dice.of(&[0, 1, 1, 1, 4])).map(|_| action));
        }
        Self { actions, clients: dice.of(&[1, 2, 2, 3, 5]) }
    }

    /// A mix in which queues keep earning direct rings, for all else to come upon.
    pub fn with_direct_rings(dice: &mut Dice) -> Self {
        let mut menu = Self::new(dice);
        for &(weight, action) in direct::ALL {
            menu.actions.extend((0..weight * 12).map(|_| action));
        }
        menu
    }

    /// A mix in which backlogs outgrow memory, and the disk is slow and sometimes fails.
    pub fn with_spilling(dice: &mut Dice) -> Self {
        let mut menu = Self::new(dice);
        for &(weight, action) in spilling::ALL {
            menu.actions.extend((0..weight * dice.of(&[1, 4, 4])).map(|_| action));
        }
        menu
    }

    /// A mix of actors, their calls, and tasks that need resources.
    pub fn with_actors(dice: &mut Dice) -> Self {
        let mut menu = Self::new(dice);
        for &(weight, action) in [keeping::ALL, working::ALL, storing::ALL].into_iter().flatten() {
            menu.actions.extend((0..weight * dice.of(&[3, 6, 6, 12])).map(|_| action));
        }
        menu
    }

    /// Adds what an operator does.
    pub fn and_operating(mut self, dice: &mut Dice) -> Self {
        for &(weight, action) in operating::ALL {
            self.actions.extend((0..weight * dice.of(&[0, 2, 2, 6])).map(|_| action));
        }
        self
    }

    pub fn act(&self, world: &mut World) {
        let connected = world.actors.values().filter(|actor| actor.life != Life::Lingering).count();
        if connected < self.clients {
            lives::connect(world);
        }
        if world.dice.one_in(3) {
            lives::carry_on(world);
        }
        if let Some(client) = world.someone(|actor| actor.life == Life::Running) {
            managing::have_a_queue(world, client);
            (0..8).find_map(|_| world.dice.of(&self.actions)(world, client));
        }
        if world.dice.one_in(world.lag) {
            world.turn();
        }
    }
}
