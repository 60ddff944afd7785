//! `restart`.

use serde_json::json;

use super::failure::Result;
use super::global::Global;

pub fn run(global: &Global) -> Result<()> {
    let client = global.connect("restart")?;
    client.restart()?;
    let status = client.status()?;
    let (version, pid) = (status.version, status.pid);
    let text = || format!("brokerd {version} has taken over, as process {pid}\n");
    global.report(&json!({ "version": version, "pid": pid }), text)
}
