//! MessagePack as Python objects: the values that Rust programs put, and the daemon's reports.

use std::fmt;

use brokerd_client::{Error, ErrorKind};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyList, PyString, PyTuple};
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Serialize, Serializer, ser};

use crate::interpreter::exception;

/// Each level of nesting takes stack, of which a thread may have little.
const MAX_DEPTH: usize = 128;

pub fn decode<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let mut input = rmp_serde::Deserializer::from_read_ref(bytes);
    input.set_max_depth(MAX_DEPTH);
    Value(py).deserialize(&mut input).map_err(|cause| unreadable(py, &cause))
}

pub fn encode(value: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    rmp_serde::to_vec(&Plain(value.clone(), 0)).map_err(|cause| {
        PyTypeError::new_err(format!(
            "{cause} cannot go to another language; use None, numbers, str, bytes, lists and dicts"
        ))
    })
}

/// Built-in data, and how deeply it is nested.
struct Plain<'py>(Bound<'py, PyAny>, usize);

impl Serialize for Plain<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let (value, inner) = (&self.0, |item| Plain(item, self.1 + 1));
        if self.1 >= MAX_DEPTH {
            Err(ser::Error::custom(format!("data nested over {MAX_DEPTH} deep")))
        } else if value.is_none() {
            out.serialize_unit()
        } else if let Ok(flag) = value.cast::<PyBool>() {
            out.serialize_bool(flag.is_true())
        } else if let Ok(text) = value.cast::<PyString>() {
            out.serialize_str(text.to_str().map_err(ser::Error::custom)?)
        } else if let Ok(bytes) = value.cast::<PyBytes>() {
            out.serialize_bytes(bytes.as_bytes())
        } else if let Ok(list) = value.cast::<PyList>() {
            out.collect_seq(list.to_tuple().iter().map(inner))
        } else if let Ok(tuple) = value.cast::<PyTuple>() {
            out.collect_seq(tuple.iter().map(inner))
        } else if let Ok(dict) = value.cast::<PyDict>() {
            let entries: Vec<_> = dict.iter().collect();
            out.collect_map(entries.into_iter().map(|(key, value)| (inner(key), inner(value))))
        } else if let Ok(number) = value.cast::<pyo3::types::PyFloat>() {
            out.serialize_f64(number.value())
        } else if let Ok(number) = value.extract::<i64>() {
            out.serialize_i64(number)
        } else if let Ok(number) = value.extract::<u64>() {
            out.serialize_u64(number)
        } else {
            Err(ser::Error::custom(format!("this {}", value.get_type())))
        }
    }
}

pub fn report<'py>(py: Python<'py>, report: &impl Serialize) -> PyResult<Bound<'py, PyAny>> {
    decode(py, &rmp_serde::to_vec_named(report).map_err(|cause| unreadable(py, &cause))?)
}

fn unreadable(py: Python<'_>, cause: &dyn fmt::Display) -> PyErr {
    let text = format!("cannot read the payload as MessagePack: {cause}");
    exception(py, &Error::new(ErrorKind::Encoding, text))
}

#[derive(Clone, Copy)]
struct Value<'py>(Python<'py>);

impl<'de, 'py> DeserializeSeed<'de> for Value<'py> {
    type Value = Bound<'py, PyAny>;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Self::Value, D::Error> {
        input.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($visit:ident($type:ty)),*) => {$(
        fn $visit<E: de::Error>(self, value: $type) -> Result<Self::Value, E> {
            value.into_bound_py_any(self.0).map_err(E::custom)
        }
    )*};
}

impl<'de, 'py> Visitor<'de> for Value<'py> {
    type Value = Bound<'py, PyAny>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value without extension types")
    }

    scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Self::Value, E> {
        Ok(PyBytes::new(self.0, bytes).into_any())
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(self.0.None().into_bound(self.0))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let list = PyList::empty(self.0);
        while let Some(item) = items.next_element_seed(self)? {
            list.append(item).map_err(de::Error::custom)?;
        }
        Ok(list.into_any())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        let dict = PyDict::new(self.0);
        while let Some((key, value)) = entries.next_entry_seed(self, self)? {
            dict.set_item(key, value).map_err(de::Error::custom)?;
        }
        Ok(dict.into_any())
    }
}
