//! What every kind of run does with its broker's state.

use super::host::FakeHost;
use crate::Broker;
use crate::message::Message;

/// A message's payload, wherever it lies.
pub fn payload_of<'a>(broker: &'a Broker<FakeHost>, message: &'a Message) -> &'a [u8] {
    broker.host.contents(broker.payload(message, None))
}

pub fn save_and_restore(broker: &mut Broker<FakeHost>) {
    let saved = postcard::to_stdvec(&broker.state).expect("the state serializes");
    broker.state = postcard::from_bytes(&saved).expect("the state deserializes");
}
