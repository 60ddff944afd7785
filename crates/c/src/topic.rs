//! Topics.

use std::ffi::{c_char, c_void};

use ::brokerd_client::{Client, Topic};

use crate::arguments::{self, optional_text, text};
use crate::client::brokerd_client;
use crate::envelope::{Item, Wrapping, brokerd_envelope};
use crate::handle::{self, kind};
use crate::loan::brokerd_loan;
use crate::queue::brokerd_queue;
use crate::settings::brokerd_settings;
use crate::status::{brokerd_status, guard};
use crate::wait::{block_on, timeout};

/// Passes each message to every subscription, with one copy of its payload for all.
pub struct brokerd_topic {
    topic: Topic,
    client: Client,
}
kind!(brokerd_topic, "topic");

/// Opens a topic. Unless `history` is 0, each new subscription begins with so many past messages.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_topic_open(
    client: *const brokerd_client,
    name: *const c_char,
    history: u64,
    topic: Option<&mut *mut brokerd_topic>,
) -> brokerd_status {
    handle::give(topic, || {
        let client = handle::get(client)?.0.clone();
        // SAFETY: the contract.
        let name = unsafe { text(name, "name") }?;
        Ok(brokerd_topic { topic: client.topic_with_history(name, history)?, client })
    })
}

/// Publishes to all subscriptions at once, when each that blocks has room.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_topic_publish(
    topic: *const brokerd_topic,
    data: *const c_void,
    size: usize,
    envelope: *const brokerd_envelope,
    timeout_ms: i64,
) -> brokerd_status {
    guard(|| {
        let brokerd_topic { topic, client } = handle::get(topic)?;
        // SAFETY: the contract.
        let item = unsafe { Item::read(data, size, envelope) }?;
        block_on(client, topic.publish_async(item, timeout(timeout_ms)?))
    })
}

/// Borrows `size` bytes of the arena. Sending the loan publishes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_topic_loan(
    topic: *const brokerd_topic,
    size: usize,
    envelope: *const brokerd_envelope,
    timeout_ms: i64,
    loan: Option<&mut *mut brokerd_loan>,
) -> brokerd_status {
    handle::give(loan, || {
        let (brokerd_topic { topic, client }, timeout) =
            (handle::get(topic)?, timeout(timeout_ms)?);
        // SAFETY: the contract.
        let wrapping = unsafe { Wrapping::read(envelope, size) }?;
        let borrow = |len| block_on(client, topic.loan_async(len, timeout));
        brokerd_loan::new(client.clone(), size, wrapping, borrow)
    })
}

/// Opens a queue for what is published from now on. All who name the same `group` share one, which
/// lasts until it is deleted. With NULL, the subscription is this handle's alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brokerd_topic_subscribe(
    topic: *const brokerd_topic,
    group: *const c_char,
    settings: *const brokerd_settings,
    queue: Option<&mut *mut brokerd_queue>,
) -> brokerd_status {
    handle::give(queue, || {
        let topic = &handle::get(topic)?.topic;
        // SAFETY: the contract.
        let (group, settings) =
            unsafe { (optional_text(group, "group")?, arguments::options(settings, "settings")?) };
        settings.open(|settings| match group {
            Some(group) => topic.subscribe_group(group, settings),
            None => topic.subscribe(settings),
        })
    })
}

/// Frees the handle. Subscriptions go on.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_topic_free(topic: *mut brokerd_topic) -> brokerd_status {
    handle::free(topic)
}
