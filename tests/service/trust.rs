//! A client does not trust a daemon that another ordinary user planted where it looks by itself.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::symlink;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::os::unix::process::CommandExt;

use crate::kit::*;

const BROKERCTL: &str = env!("CARGO_BIN_EXE_brokerctl");

fn carols_daemon() -> Daemon {
    Daemon::run_by(CAROL, &format!("[namespaces.default]\nusers = [{ALICE}]"))
}

#[test]
fn at_the_users_address_only_the_user_is_trusted() {
    if lacks_root() {
        return;
    }
    let daemon = carols_daemon();
    let brokerctl = copy_program(BROKERCTL, daemon.directory());
    symlink(".", daemon.directory().join("brokerd")).unwrap();
    let status = |uid, variable, value: &Path| {
        run(clean(&brokerctl).arg("status").env(variable, value).uid(uid).gid(uid))
    };
    for uid in [ALICE, 0] {
        let (code, text) = status(uid, "XDG_RUNTIME_DIR", daemon.directory());
        assert_eq!(code, 2);
        mentions(text, &[&format!("user {CAROL}"), "not trusted", "BROKERD_SOCKET"]);
    }
    assert_eq!(status(CAROL, "XDG_RUNTIME_DIR", daemon.directory()).0, 0);
    assert_eq!(status(ALICE, "BROKERD_SOCKET", &daemon.socket).0, 0);
}

#[test]
fn at_the_systems_address_the_user_to_whom_root_gave_the_directory_is_trusted() {
    let unshare = || {
        let mut command = clean("unshare");
        command.args(["--mount", "--pid", "--fork"]);
        command
    };
    let can_unshare = || unshare().arg("true").status().is_ok_and(|status| status.success());
    if lacks_root() || lacks("`unshare`, to have a /run of its own", can_unshare()) {
        return;
    }
    let daemon = carols_daemon();
    let brokerctl = copy_program(BROKERCTL, daemon.directory());
    // As in a container, where the daemon's process cannot be seen.
    let status = |run_mode: &str| {
        let script = format!(
            "mount -t tmpfs -o mode={run_mode} tmpfs /run && mkdir /run/brokerd &&
             mount --bind -o ro \"$1\" /run/brokerd &&
             setpriv --reuid {ALICE} --regid {ALICE} --clear-groups \"$2\" status"
        );
        run(unshare().args(["sh", "-c", &script, "sh"]).arg(daemon.directory()).arg(&brokerctl))
    };
    let (code, text) = status("755");
    assert_eq!(code, 0, "{text}");
    mentions(status("1777").1, &["not trusted"]);
    chmod(daemon.directory(), 0o777);
    mentions(status("755").1, &["not trusted"]);
    chmod(daemon.directory(), 0o755);
    chown(daemon.directory(), Some(BOB), None).unwrap();
    mentions(status("755").1, &["not trusted"]);
}

#[test]
fn another_users_listener_at_an_abstract_address_is_told_nothing() {
    if lacks_root() {
        return;
    }
    let name = format!("brokerd-test-planted-{}", std::process::id());
    let address = SocketAddr::from_abstract_name(&name).unwrap();
    let planted = as_user(CAROL, &[], || UnixListener::bind_addr(&address).unwrap());
    let refusal = as_user(ALICE, &[], || Client::connect(format!("@{name}")));
    mentions(fails(Denied, refusal), &[&format!("user {CAROL}")]);
    assert_eq!(std::io::read_to_string(planted.accept().unwrap().0).unwrap(), "");
}
