//! Creating and ending actors, and giving pools their resources.

use brokerd_client::{ActorOptions, Resources};
use pyo3::prelude::*;

use crate::client::Client;
use crate::handle::Handle;
use crate::interpreter::ask;
use crate::refs::Ref;

type Amounts = Vec<(String, f64)>;

pub fn resources(amounts: &[(String, f64)]) -> Resources {
    amounts.iter().fold(Resources::new(), |all, (name, amount)| all.with(name, *amount))
}

#[pyfunction]
pub fn provide(
    py: Python<'_>,
    client: &Client,
    pool: &str,
    supply: Amounts,
    gpus: Vec<String>,
) -> PyResult<()> {
    let gpus: Vec<&str> = gpus.iter().map(String::as_str).collect();
    ask(py, || client.inner.provide(pool, &resources(&supply), &gpus))
}

#[pyfunction]
#[pyo3(signature = (about, label, orders, constructor, inputs, *, name, get_if_exists, detached, max_restarts, needs))]
#[allow(clippy::too_many_arguments, reason = "Python names them")]
pub fn create_actor(
    about: &Bound<'_, Ref>,
    label: &str,
    orders: &Handle,
    constructor: (Bound<'_, Ref>, Bound<'_, Ref>),
    inputs: Vec<u64>,
    name: Option<&str>,
    get_if_exists: bool,
    detached: bool,
    max_restarts: u32,
    needs: Option<(String, Amounts)>,
) -> PyResult<Ref> {
    let client = about.get().client.bind(about.py());
    let inner_of = |it: &Bound<'_, Ref>| it.get().for_use_by(client.get());
    let mut options =
        ActorOptions::new(label).about(inner_of(about)?).kept_by(&orders.queue, max_restarts);
    options = options.constructor(inner_of(&constructor.0)?, inner_of(&constructor.1)?);
    options = options.after(inputs.into_iter().map(brokerd_client::Handle));
    if let Some(name) = name {
        options = options.name(name, get_if_exists);
    }
    if let Some((pool, needs)) = needs {
        options = options.needs(&pool, resources(&needs));
    }
    options = if detached { options.detached() } else { options };
    create(client, &options)
}

#[pyfunction]
pub fn create_task_process(
    about: &Bound<'_, Ref>,
    label: &str,
    needs: (String, Amounts),
    max_restarts: u32,
) -> PyResult<Ref> {
    let client = about.get().client.bind(about.py());
    let options = ActorOptions::new(label).about(about.get().for_use_by(client.get())?);
    create(client, &options.needs(&needs.0, resources(&needs.1)).for_task(max_restarts))
}

fn create(client: &Bound<'_, Client>, options: &ActorOptions) -> PyResult<Ref> {
    let inner = &client.get().inner;
    Ok(Ref::new(ask(client.py(), || inner.create_actor(options))?.reference().clone(), client))
}

#[pyfunction]
pub fn actor_by_name(client: &Bound<'_, Client>, name: &str) -> PyResult<Ref> {
    let inner = &client.get().inner;
    Ok(Ref::new(ask(client.py(), || inner.actor(name))?.reference().clone(), client))
}

#[pyfunction]
pub fn kill_actor(py: Python<'_>, client: &Client, actor: u64, restart: bool) -> PyResult<()> {
    ask(py, || client.inner.kill_actor(brokerd_client::Handle(actor), restart))
}

#[pyfunction]
pub fn actor_exited(py: Python<'_>, client: &Client, actor: u64, how: &str) -> PyResult<()> {
    ask(py, || client.inner.actor_exited(brokerd_client::Handle(actor), how))
}
