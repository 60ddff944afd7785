//! What every kind of run does with its broker's state.

use super::host::FakeHost;
use crate::broker::Broker;
use crate::broker::message::Message;

/// A message's payload, wherever it lies.
pub fn payload_of<'a>(broker: &'a Broker<FakeHost>, message: &'a Message) -> &'a [u8] {
    broker.host.contents(broker.payload(message, None))
}

pub fn save_and_restore(broker: &mut Broker<FakeHost>) {
    let saved = rmp_serde::to_vec(&broker.state).expect("the state serializes");
    broker.state = rmp_serde::from_slice(&saved).expect("the state deserializes");
}
