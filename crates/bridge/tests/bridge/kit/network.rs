//! Two network namespaces with a cable between them, and no way out.

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::process::Child;

use super::*;

/// The address of the near side.
pub const NEAR: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);

/// A namespace lasts as long as this process, which ends when its input is closed.
pub struct Side(Child);

pub struct Network {
    pub near: Side,
    pub far: Side,
}

impl Side {
    fn new(mut unshare: Command) -> Option<Self> {
        let holder = unshare.args(["--net", "cat"]).stdin(Stdio::piped()).stderr(Stdio::null());
        let (mut side, mut has_failed) = (Self(holder.spawn().ok()?), false);
        let name = format!("/proc/{}/comm", side.0.id());
        wait_until("the namespace exists", || {
            has_failed = side.0.try_wait().unwrap().is_some();
            has_failed || fs::read_to_string(&name).is_ok_and(|name| name == "cat\n")
        });
        (!has_failed).then_some(side)
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut nsenter = command("nsenter");
        nsenter.args(["--user", "--net", "--preserve-credentials", "--target"]);
        nsenter.arg(self.0.id().to_string()).arg(program);
        nsenter
    }

    fn ip(&self, arguments: &str) -> Option<()> {
        let mut ip = self.command("ip");
        // Debian has it in /usr/sbin.
        ip.env("PATH", env::var("PATH").unwrap_or_default() + ":/usr/sbin");
        ip.args(arguments.split(' ')).status().ok()?.success().then_some(())
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

impl Network {
    pub fn new() -> Self {
        Self::try_new().expect("cannot set up network namespaces")
    }

    pub fn try_new() -> Option<Self> {
        let mut unshare = command("unshare");
        unshare.args(["--user", "--map-root-user"]);
        let near = Side::new(unshare)?;
        let far = Side::new(near.command("unshare"))?;
        near.ip(&format!("link add name near type veth peer name far netns {}", far.0.id()))?;
        near.ip(&format!("address add {NEAR}/24 dev near"))?;
        far.ip("address add 10.0.0.2/24 dev far")?;
        near.ip("link set dev lo up")?;
        near.ip("link set dev near up")?;
        far.ip("link set dev far up")?;
        Some(Self { near, far })
    }

    pub fn set_connected(&self, is_connected: bool) {
        let state = if is_connected { "up" } else { "down" };
        self.near.ip(&format!("link set dev near {state}")).unwrap();
    }
}
