//! Noticing that Python's variables have changed, quickly enough to look before every task.

use std::ptr;

use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;
use pyo3::sync::critical_section::with_critical_section;
use pyo3::types::{PyDict, PyInt, PyList, PyString};
use pyo3::{ffi, intern};

use crate::interpreter::attribute;
use crate::process::WorkingDirectory;
use crate::source::checksum;

/// How something was when the watch was made. Objects are compared by identity, and are kept, so
/// that no other can take their address.
enum Observation {
    Entry(Py<PyDict>, Py<PyAny>, Option<Py<PyAny>>),
    Attribute(Py<PyAny>, Py<PyString>, Option<Py<PyAny>>),
    /// The keys and the values, in turn.
    Entries(Py<PyDict>, Snapshot),
    List(Py<PyList>, Snapshot),
    Items(Py<PyAny>, Snapshot),
    Length(Py<PyAny>, usize),
    /// A buffer and its checksum.
    Bytes(Py<PyAny>, u64),
    Directory(WorkingDirectory),
    Other(Py<Watch>),
}

type Address = usize;

struct Snapshot {
    objects: Vec<Py<PyAny>>,
    addresses: Vec<Address>,
}

impl Snapshot {
    fn of(objects: Vec<Py<PyAny>>) -> Self {
        Self { addresses: objects.iter().map(|it| it.as_ptr() as Address).collect(), objects }
    }

    fn traverse(&self, owner: &Py<PyAny>, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.objects.iter().chain([owner]).try_for_each(|it| visit.call(it))
    }
}

/// Says whether all that it was given is still as it was.
#[pyclass(frozen, module = "brokerd._native")]
pub struct Watch(Vec<Observation>);

#[pymethods]
impl Watch {
    /// `entries` and `attributes` may be absent. `contents` are containers, of which every item
    /// counts. `directory` is for the working directory.
    #[new]
    #[pyo3(signature = (*, entries, attributes, contents, lengths, buffers, directory))]
    fn new(
        entries: Vec<(Bound<'_, PyDict>, Bound<'_, PyAny>)>,
        attributes: Vec<(Bound<'_, PyAny>, Bound<'_, PyString>)>,
        contents: Vec<Bound<'_, PyAny>>,
        lengths: Vec<Bound<'_, PyAny>>,
        buffers: Vec<Bound<'_, PyAny>>,
        directory: bool,
    ) -> PyResult<Self> {
        let mut observations = Vec::new();
        for (dict, key) in entries {
            let value = dict.get_item(&key)?.map(Bound::unbind);
            observations.push(Observation::Entry(dict.unbind(), key.unbind(), value));
        }
        for (owner, name) in attributes {
            let value = attribute(&owner, &name).ok().map(Bound::unbind);
            observations.push(Observation::Attribute(owner.unbind(), name.unbind(), value));
        }
        for container in contents {
            observations.push(contents_of(container)?);
        }
        for container in lengths {
            let len = container.len()?;
            observations.push(Observation::Length(container.unbind(), len));
        }
        for exporter in buffers {
            let sum = checksum(&exporter, 0)?;
            observations.push(Observation::Bytes(exporter.unbind(), sum));
        }
        observations.extend(directory.then(|| Observation::Directory(WorkingDirectory::now())));
        Ok(Self(observations))
    }

    /// One watch of both.
    fn joined(slf: Py<Self>, other: Py<Self>) -> Self {
        Self(vec![Observation::Other(slf), Observation::Other(other)])
    }

    fn is_unchanged(&self, py: Python<'_>) -> bool {
        self.0.iter().all(|observation| observation.still_holds(py))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.0.iter().try_for_each(|observation| match observation {
            Observation::Entry(dict, key, value) => {
                visit.call(dict)?;
                visit.call(key)?;
                visit.call(value)
            }
            Observation::Attribute(owner, _, value) => {
                visit.call(owner).and_then(|()| visit.call(value))
            }
            Observation::Entries(dict, snapshot) => snapshot.traverse(dict.as_any(), &visit),
            Observation::List(list, snapshot) => snapshot.traverse(list.as_any(), &visit),
            Observation::Items(owner, snapshot) => snapshot.traverse(owner, &visit),
            Observation::Length(owner, _) | Observation::Bytes(owner, ..) => visit.call(owner),
            Observation::Directory(_) => Ok(()),
            Observation::Other(watch) => visit.call(watch),
        })
    }
}

impl Observation {
    fn still_holds(&self, py: Python<'_>) -> bool {
        match self {
            Self::Entry(dict, key, then) => {
                dict.bind(py).get_item(key).is_ok_and(|now| is_same(now, then.as_ref()))
            }
            Self::Attribute(owner, name, then) => {
                is_same(attribute(owner.bind(py), name.bind(py)).ok(), then.as_ref())
            }
            Self::Entries(dict, then) => has_entries(dict.bind(py), &then.addresses),
            Self::List(list, then) => has_items(list.bind(py), &then.addresses),
            Self::Items(container, then) => container.bind(py).try_iter().is_ok_and(|mut now| {
                then.objects
                    .iter()
                    .all(|then| now.next().is_some_and(|it| it.is_ok_and(|it| it.is(then))))
                    && now.next().is_none()
            }),
            Self::Length(container, then) => container.bind(py).len().is_ok_and(|it| it == *then),
            Self::Bytes(exporter, then) => {
                checksum(exporter.bind(py), 0).is_ok_and(|it| it == *then)
            }
            Self::Directory(then) => then.is_current(),
            Self::Other(watch) => watch.get().is_unchanged(py),
        }
    }
}

/// A counter that is kept in C gives a new object each time, so integers are compared by value.
fn is_same(now: Option<Bound<'_, PyAny>>, then: Option<&Py<PyAny>>) -> bool {
    let (Some(now), Some(then)) = (&now, then) else { return now.is_none() && then.is_none() };
    let is_integer = |it: &Bound<'_, PyAny>| it.is_exact_instance_of::<PyInt>();
    now.is(then)
        || (is_integer(now) && is_integer(then.bind(now.py())) && now.eq(then).unwrap_or(false))
}

fn contents_of(container: Bound<'_, PyAny>) -> PyResult<Observation> {
    let py = container.py();
    let items_of = |iterable: &Bound<'_, PyAny>| -> PyResult<Vec<Py<PyAny>>> {
        iterable.try_iter()?.map(|item| item.map(Bound::unbind)).collect()
    };
    if let Ok(list) = container.cast_exact::<PyList>() {
        return Ok(Observation::List(list.clone().unbind(), Snapshot::of(items_of(list)?)));
    }
    let Ok(dict) = container.cast::<PyDict>() else {
        return Ok(Observation::Items(
            container.clone().unbind(),
            Snapshot::of(items_of(&container)?),
        ));
    };
    // `dict.items` gives the entries that `has_entries` will see, even if a subclass overrides it.
    let pairs = py.get_type::<PyDict>().call_method1(intern!(py, "items"), (dict,))?;
    // Copied in one step, since another thread may be changing the dictionary.
    let pairs = py.get_type::<PyList>().call1((pairs,))?;
    let mut entries = Vec::new();
    for pair in pairs.try_iter()? {
        entries.extend(items_of(&pair?)?);
    }
    Ok(Observation::Entries(dict.clone().unbind(), Snapshot::of(entries)))
}

/// This and [`has_items`] check `os.environ` and `sys.path` before every task. To be quick, they
/// compare addresses and leave the reference counts alone.
#[allow(unsafe_code)]
fn has_entries(dict: &Bound<'_, PyDict>, mut then: &[Address]) -> bool {
    with_critical_section(dict, || {
        let (mut position, mut key, mut value) = (0, ptr::null_mut(), ptr::null_mut());
        let dict = dict.as_ptr();
        // SAFETY: the dictionary is locked, and what it lends is compared but not used.
        while unsafe { ffi::PyDict_Next(dict, &raw mut position, &raw mut key, &raw mut value) } > 0
        {
            match then {
                [k, v, rest @ ..] if *k == key as Address && *v == value as Address => then = rest,
                _ => return false,
            }
        }
        then.is_empty()
    })
}

#[allow(unsafe_code)]
fn has_items(list: &Bound<'_, PyList>, then: &[Address]) -> bool {
    with_critical_section(list, || {
        let (len, list) = (list.len(), list.as_ptr());
        // SAFETY: the list is locked, and what it lends is compared but not used.
        let item = |index| unsafe { ffi::PyList_GetItem(list, index as isize) } as Address;
        len == then.len() && (0..len).all(|index| item(index) == then[index])
    })
}
