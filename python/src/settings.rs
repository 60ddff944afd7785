//! A queue's settings, from keyword arguments.

use brokerd_client::Settings;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::interpreter::exception;
use crate::wait::seconds;

/// Those that are `None` stay unset.
pub fn read_settings(arguments: &Bound<'_, PyDict>) -> PyResult<Settings> {
    let py = arguments.py();
    let mut settings = Settings::new();
    for (name, value) in arguments.iter().filter(|(_, value)| !value.is_none()) {
        let name: &str = name.extract()?;
        let bad = |wanted| PyValueError::new_err(format!("{name} must be {wanted}, not {value:?}"));
        let count = || value.extract::<u64>().map_err(|_| bad("a whole number, 0 or more"));
        let few = || value.extract::<u32>().map_err(|_| bad("a whole number from 0 to 4294967295"));
        let word = || value.extract::<&str>().map_err(|_| bad("a string"));
        let unknown = |error| exception(py, &error);
        settings = match name {
            "maxsize" => settings.max_items(count()?),
            "max_bytes" => settings.max_bytes(count()?),
            "order" => settings.order(word()?.parse().map_err(unknown)?),
            "when_full" => settings.when_full(word()?.parse().map_err(unknown)?),
            "max_attempts" => settings.max_attempts(few()?),
            "seed" => settings.seed(count()?),
            "min_after_dequeue" => settings.min_after_dequeue(count()?),
            "producers" => settings.producers(few()?),
            "durable" => settings.durable(value.extract().map_err(|_| bad("True or False"))?),
            "paused" => settings.paused(value.extract().map_err(|_| bad("True or False"))?),
            "ttl" => settings.ttl(seconds(name, value.extract().map_err(|_| bad("seconds"))?)?),
            _ => return Err(PyTypeError::new_err(format!("a queue has no setting {name:?}"))),
        };
    }
    Ok(settings)
}
