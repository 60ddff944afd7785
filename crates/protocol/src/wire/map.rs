//! Settings and reports, which travel as maps.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, error};

/// Appends `value` with its structs as maps, so that other languages see the fields' names.
pub fn write_map(value: &impl Serialize, out: &mut Vec<u8>) {
    rmp_serde::encode::write_named(out, value).expect("the protocol's structs always serialize");
}

/// Reads what [`write_map`] wrote.
pub fn read_map<T: DeserializeOwned>(input: &mut &[u8]) -> Result<T, Error> {
    let mut deserializer = rmp_serde::Deserializer::new(input);
    deserializer.set_max_depth(8);
    T::deserialize(&mut deserializer).map_err(|cause| error!(Protocol, "{cause}"))
}
