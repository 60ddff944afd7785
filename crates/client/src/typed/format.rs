//! How values become payloads, and what their type is called.

use std::any::type_name;
use std::borrow::Borrow;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Envelope, Error, Message, Outgoing, Result};

/// A way to carry values of type `T`: [`Serde`] or [`Plain`](super::Plain).
pub trait Format<T>: Sealed {
    /// What a consumer is given.
    type Received: Borrow<T>;

    /// What every program that opens the queue must agree on.
    #[doc(hidden)]
    fn describe() -> String;

    #[doc(hidden)]
    fn encode(value: &T) -> Result<impl Outgoing>;

    #[doc(hidden)]
    fn decode(message: Message) -> Result<Self::Received, (Error, Message)>;
}

pub trait Sealed {}

/// Any serde value, as MessagePack with named fields. Python reads a struct as a `dict`.
#[derive(Debug)]
pub enum Serde {}

impl Sealed for Serde {}

impl<T: Serialize + DeserializeOwned> Format<T> for Serde {
    type Received = T;

    fn describe() -> String {
        format!("{} (serde)", name_of::<T>())
    }

    fn encode(value: &T) -> Result<impl Outgoing> {
        Envelope::new().wrap_value(value)
    }

    fn decode(message: Message) -> Result<T, (Error, Message)> {
        message.value().map_err(|error| (error, message))
    }
}

/// The name of a type without its paths, so that each program can declare it for itself.
pub(super) fn name_of<T>() -> String {
    let mut name = String::new();
    for piece in type_name::<T>().split("::") {
        let in_path = |it: char| it.is_alphanumeric() || matches!(it, '_' | '{' | '}');
        name.truncate(name.trim_end_matches(in_path).len());
        name += piece;
    }
    // Only some compilers show lifetimes.
    name.replace("<'_>", "").replace("'_, ", "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_its_parameters_and_loses_its_paths() {
        let in_closure = || {
            struct Job;
            name_of::<(Vec<Job>, [Option<String>; 2], u8)>()
        };
        assert_eq!(in_closure(), "(Vec<Job>, [Option<String>; 2], u8)");
        assert_eq!(name_of::<(std::borrow::Cow<str>, std::str::Chars)>(), "(Cow<str>, Chars)");
    }
}
