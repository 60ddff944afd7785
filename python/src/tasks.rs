//! Submitting and running tasks.
//!
//! Between Python programs, a task's arguments are the pickled tuple `(args, kwargs, places)`. The
//! places are the positions and keywords at which its inputs belong. Other languages send and
//! receive a MessagePack array of positional arguments, which the inputs follow.

use brokerd_client::{Duty, Encoding, ErrorKind, Message, Returned, TaskContext, WorkerOptions};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};

use crate::actors::resources;
use crate::client::Client;
use crate::decode::{decode, value_of};
use crate::encode::{Item, Pickling, encode_failure};
use crate::handle::Handle;
use crate::interpreter::ask;
use crate::msgpack;
use crate::refs::Ref;
use crate::wait::{Block, blocking, seconds};

/// Where the tasks of one function go.
#[pyclass(frozen, module = "brokerd._native")]
pub struct Function {
    inner: brokerd_client::Function,
    #[pyo3(get)]
    client: Py<Client>,
}

impl Function {
    fn changed(
        &self,
        py: Python<'_>,
        change: impl FnOnce(brokerd_client::Function) -> brokerd_client::Function,
    ) -> Self {
        Self { inner: change(self.inner.clone()), client: self.client.clone_ref(py) }
    }

    fn send(
        &self,
        py: Python<'_>,
        item: Item,
        inputs: &[brokerd_client::Ref],
        count: usize,
    ) -> PyResult<Py<PyAny>> {
        let client = self.client.bind(py);
        let results =
            blocking(client, self.inner.submit_returning_async(count, item, inputs, None))?;
        let mut results = results.into_iter().map(|result| Ref::new(result, client));
        match count {
            1 => results.next().into_py_any(py),
            _ => results.collect::<Vec<_>>().into_py_any(py),
        }
    }
}

#[pymethods]
impl Function {
    #[new]
    fn new(
        client: Py<Client>,
        name: &str,
        pool: Option<&str>,
        code: Option<&Ref>,
    ) -> PyResult<Self> {
        let mut inner = client.get().inner.function(name);
        if let Some(pool) = pool {
            inner = inner.pool(pool);
        }
        if let Some(code) = code {
            inner = inner.code(code.for_use_by(client.get())?);
        }
        Ok(Self { inner, client })
    }

    fn is_connected(&self) -> bool {
        self.client.get().inner.is_connected()
    }

    fn with_attempts(&self, py: Python<'_>, max_attempts: u32) -> Self {
        self.changed(py, |inner| inner.max_attempts(max_attempts))
    }

    fn with_needs(&self, py: Python<'_>, needs: Vec<(String, f64)>) -> Self {
        self.changed(py, |inner| inner.needs(resources(&needs)))
    }

    fn with_stream(&self, py: Python<'_>, channel: &Handle) -> Self {
        self.changed(py, |inner| inner.stream(&channel.queue))
    }

    fn of_actor(&self, py: Python<'_>, actor: &Ref) -> PyResult<Self> {
        let actor = self.client.get().inner.actor_of(actor.for_use_by(self.client.get())?);
        Ok(self.changed(py, |inner| inner.actor(&actor)))
    }

    fn workers(&self, py: Python<'_>) -> PyResult<u64> {
        ask(py, || self.inner.workers())
    }

    /// Submits a call to a Python function.
    fn submit(
        &self,
        args: &Bound<'_, PyTuple>,
        kwargs: &Bound<'_, PyDict>,
        count: usize,
    ) -> PyResult<Py<PyAny>> {
        let py = args.py();
        let is_ref = |value: Bound<'_, PyAny>| value.is_exact_instance_of::<Ref>();
        if kwargs.is_empty() && !args.iter().any(is_ref) {
            let arguments = (args, kwargs, ()).into_bound_py_any(py)?;
            let item = Item::encode_as(&arguments, Pickling::ByValue, &self.client)?;
            return self.send(py, item, &[], count);
        }
        let (args, kwargs, places) = (args.to_list(), kwargs.copy()?, PyList::empty(py));
        let mut inputs = Vec::new();
        for (position, value) in args.iter().enumerate() {
            if let Ok(input) = value.cast::<Ref>() {
                inputs.push(input.get().for_use_by(self.client.get())?);
                places.append(position)?;
                args.set_item(position, py.None())?;
            }
        }
        for (keyword, value) in kwargs.iter() {
            if let Ok(input) = value.cast::<Ref>() {
                inputs.push(input.get().for_use_by(self.client.get())?);
                places.append(&keyword)?;
                kwargs.set_item(keyword, py.None())?;
            }
        }
        let arguments = (args, kwargs, places).into_bound_py_any(py)?;
        self.send(py, Item::encode_as(&arguments, Pickling::ByValue, &self.client)?, &inputs, count)
    }

    /// Submits a call to a function in any language.
    fn submit_portable(&self, args: &Bound<'_, PyTuple>, count: usize) -> PyResult<Py<PyAny>> {
        let plain = args.iter().position(|it| it.is_instance_of::<Ref>()).unwrap_or(args.len());
        let input = |value: Bound<'_, PyAny>| match value.cast::<Ref>() {
            Ok(input) => input.get().for_use_by(self.client.get()),
            Err(_) => Err(PyTypeError::new_err(
                "a function that is known by its name takes its references after all other arguments",
            )),
        };
        let inputs = args.iter().skip(plain).map(input).collect::<PyResult<Vec<_>>>()?;
        let item = Item::encode_as(&args.get_slice(0, plain), Pickling::Portable, &self.client)?;
        self.send(args.py(), item, &inputs, count)
    }

    /// Submits one object as the arguments. References in it are no inputs: the task does not wait
    /// for them.
    fn submit_object(&self, object: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
        self.send(object.py(), Item::for_executor(object, &self.client)?, &[], 1)
    }
}

#[pyclass(frozen, module = "brokerd._native")]
pub struct Worker {
    inner: brokerd_client::Worker,
    client: Py<Client>,
}

#[pymethods]
impl Worker {
    #[new]
    #[pyo3(signature = (client, functions, pool, slots, cancellations, actor=None))]
    fn new(
        client: &Bound<'_, Client>,
        functions: Vec<String>,
        pool: Option<&str>,
        slots: u32,
        cancellations: Option<&Handle>,
        actor: Option<u64>,
    ) -> PyResult<Self> {
        let mut options = WorkerOptions::new().slots(slots);
        options = functions.iter().fold(options, |options, name| options.function(name));
        if let Some(pool) = pool {
            options = options.pool(pool);
        }
        if let Some(handle) = actor {
            options = options.actor(brokerd_client::Handle(handle));
        }
        if let Some(handle) = cancellations {
            options = options.cancellations(&handle.queue);
        }
        let inner = &client.get().inner;
        Ok(Self {
            inner: ask(client.py(), || inner.worker_with(&options))?,
            client: client.clone().unbind(),
        })
    }

    #[pyo3(signature = (timeout, block=None))]
    fn next_task(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
        block: Option<Block>,
    ) -> PyResult<Py<PyAny>> {
        let timeout = timeout.map(|timeout| seconds("timeout", timeout)).transpose()?;
        let (worker, client) = (self.inner.clone(), self.client.clone_ref(py));
        let next = async move { Ok((worker.next_task_async(timeout).await?, client)) };
        block.unwrap_or(Block::Yes).run(self.client.bind(py), next, |py, (task, client)| {
            Task::new(py, task, client).into_py_any(py)
        })
    }

    fn set_slots(&self, py: Python<'_>, slots: u32) -> PyResult<()> {
        ask(py, || self.inner.set_slots(slots))
    }
}

#[pyclass(module = "brokerd._native")]
pub struct Task {
    #[pyo3(get)]
    handle: u64,
    #[pyo3(get)]
    function: Py<PyString>,
    #[pyo3(get)]
    code: Option<u64>,
    #[pyo3(get)]
    returns: usize,
    #[pyo3(get)]
    attempt: u32,
    /// Whether its submitter may not be Python.
    #[pyo3(get)]
    is_portable: bool,
    arguments: Option<Message>,
    inputs: Vec<brokerd_client::Ref>,
    duty: Option<Duty>,
    client: Py<Client>,
}

impl Task {
    fn new(py: Python<'_>, task: brokerd_client::Task, client: Py<Client>) -> Self {
        let (handle, code, returns) = (task.handle().0, task.code().map(|it| it.0), task.returns());
        let (function, attempt) =
            (PyString::new(py, task.function()).unbind(), task.arguments().attempt());
        let is_portable = task.arguments().encoding() != Encoding::PICKLE;
        let (arguments, inputs, duty) = task.into_parts();
        let (arguments, duty) = (Some(arguments), Some(duty));
        Self {
            handle,
            function,
            code,
            returns,
            attempt,
            is_portable,
            arguments,
            inputs,
            duty,
            client,
        }
    }

    /// Its context, if it is still running and came through `client`.
    pub fn context_on(task: &Bound<'_, Self>, client: &Bound<'_, Client>) -> Option<TaskContext> {
        let task = task.try_borrow().ok()?;
        task.duty.as_ref().filter(|_| client.is(&task.client)).map(Duty::context)
    }

    fn settle(&mut self, py: Python<'_>, results: &[Returned<Item>]) -> PyResult<()> {
        let duty = self.duty.as_mut().ok_or_else(|| PyValueError::new_err("the task has ended"))?;
        blocking(self.client.bind(py), duty.finish_async(results))?;
        (self.arguments, self.duty) = (None, None);
        self.inputs.clear();
        Ok(())
    }
}

#[pymethods]
impl Task {
    /// What was submitted. It can be taken once.
    fn take_arguments<'py>(
        &mut self,
        py: Python<'py>,
        writable: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let taken = || PyValueError::new_err("the arguments have been taken");
        decode(py, self.client.get(), self.arguments.take().ok_or_else(taken)?, writable)
    }

    /// The values of its inputs. They can be taken once.
    fn take_inputs<'py>(&mut self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (client, inputs) = (self.client.bind(py), std::mem::take(&mut self.inputs));
        let values = blocking(client, client.get().inner.fetch_async(&inputs, None))?;
        values.into_iter().map(|value| value_of(py, client.get(), value)).collect()
    }

    /// Gives it up as a failed attempt, unless it has been taken from this worker.
    fn abandon(&mut self, py: Python<'_>) -> PyResult<()> {
        let Some(duty) = self.duty.take() else { return Ok(()) };
        ask(py, || match duty.abandon() {
            Err(error) if error.kind() == ErrorKind::Stale => Ok(()),
            outcome => outcome,
        })
    }

    /// If a result cannot be stored, the task stays open.
    fn finish(&mut self, results: &Bound<'_, PyTuple>) -> PyResult<()> {
        let pickling = if self.is_portable { Pickling::Portable } else { Pickling::ByValue };
        let returned = |result: Bound<'_, PyAny>| match result.cast::<Ref>() {
            Ok(target) => target.get().for_use_by(self.client.get()).map(Returned::Alias),
            Err(_) => Item::encode_as(&result, pickling, &self.client).map(Returned::Value),
        };
        let returned = results.iter().map(returned).collect::<PyResult<Vec<_>>>()?;
        self.settle(results.py(), &returned)
    }

    fn fail(&mut self, error: &Bound<'_, PyAny>) -> PyResult<()> {
        let failure =
            |_| encode_failure(error, &self.client).map(|(why, item)| Returned::Failure(why, item));
        let failures = (0..self.returns).map(failure).collect::<PyResult<Vec<_>>>()?;
        self.settle(error.py(), &failures)
    }
}

/// Whether a pool has a task that has neither ended nor been cancelled.
#[pyfunction]
pub fn has_tasks(py: Python<'_>, client: &Client, pool: &str) -> PyResult<bool> {
    let tasks = ask(py, || client.inner.tasks())?;
    Ok(tasks.iter().any(|task| task.pool.as_deref() == Some(pool) && task.state != "cancelled"))
}

/// How many tasks the present workers of a pool have run.
#[pyfunction]
pub fn count_finished(py: Python<'_>, client: &Client, pool: &str) -> PyResult<u64> {
    let workers = ask(py, || client.inner.scheduler_info())?.workers;
    Ok(workers.iter().filter(|it| it.pool.as_deref() == Some(pool)).map(|it| it.finished).sum())
}

/// The scheduler at a glance.
#[pyfunction]
pub fn summarize_scheduler<'py>(py: Python<'py>, client: &Client) -> PyResult<Bound<'py, PyAny>> {
    msgpack::report(py, &ask(py, || client.inner.scheduler_info())?)
}

/// Every task, and every object.
#[pyfunction]
pub fn list_scheduled<'py>(py: Python<'py>, client: &Client) -> PyResult<Bound<'py, PyAny>> {
    msgpack::report(py, &ask(py, || Ok((client.inner.tasks()?, client.inner.objects()?)))?)
}
