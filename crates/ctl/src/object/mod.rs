//! `object`: named objects, and objects by handle.

mod get;
mod handle;
mod put;

use std::collections::BTreeSet;

use brokerd_client::{Client, ObjectInfo};
use clap::Subcommand;

use self::handle::{lookup_failure, parse_handle};
use super::failure::{Failure, Result};
use super::global::Global;
use super::report::{Table, or_dash};
use brokerd_units::format_size;

#[derive(Subcommand)]
pub enum Command {
    /// Store a file or standard input under a name, and print its handle
    Put(put::Put),
    /// Write an object's value to standard output
    Get(get::Get),
    /// List the named objects
    List {
        /// Also list the values, promises and results that have no name
        #[arg(long)]
        all: bool,
    },
    /// Free names; an object goes once nothing else holds it
    Delete {
        /// The objects
        #[arg(value_name = "NAME", required = true)]
        objects: Vec<String>,
        /// Take them as handles
        #[arg(long)]
        handle: bool,
    },
}

impl Command {
    pub fn run(self, global: &Global) -> Result<()> {
        let client = global.connect("object")?;
        match self {
            Self::Put(put) => put.run(&client, global),
            Self::Get(get) => get.run(&client, global),
            Self::List { all } => {
                let mut objects = if all { client.objects() } else { client.named_objects() }?;
                sort(&mut objects);
                global.report(&objects, || table(&objects))
            }
            Self::Delete { objects, handle } => {
                // A mistake in the last name must not leave the first deleted.
                let names = objects.iter().map(|object| name_to_delete(&client, object, handle));
                let names: BTreeSet<_> = names.collect::<Result<_>>()?;
                Ok(names.iter().try_for_each(|name| client.delete_named(name))?)
            }
        }
    }
}

fn name_to_delete(client: &Client, object: &str, is_handle: bool) -> Result<String> {
    if !is_handle {
        return Ok(client.named(object).map(|_| object.into())?);
    }
    let handle = parse_handle(object)?;
    let reference = client.reference(handle).map_err(|error| lookup_failure(handle, error))?;
    reference.info()?.name.ok_or_else(|| {
        Failure::error(format!(
            "object {handle} has no name to delete; it goes when its last holder lets go of it"
        ))
    })
}

/// By name, and those without one last.
pub fn sort(objects: &mut [ObjectInfo]) {
    objects.sort_by_cached_key(|it| (it.name.is_none(), it.name.clone(), it.handle));
}

pub fn table(objects: &[ObjectInfo]) -> String {
    let table =
        Table::new([">HANDLE", "NAME", "STATE", ">SIZE", ">HOLDS", ">CLIENTS", ">ALIAS OF"]);
    table.render(objects.iter().map(|object| {
        [
            object.handle.to_string(),
            or_dash(object.name.as_ref()),
            object.state.clone(),
            or_dash((object.state == "ready").then(|| format_size(object.bytes))),
            object.holds.to_string(),
            object.clients.to_string(),
            or_dash(object.alias),
        ]
    }))
}
