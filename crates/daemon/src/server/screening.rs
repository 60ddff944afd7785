//! Who may come in, and to which namespace.

use brokerd_protocol::limits::MAX_NAME_BYTES;
use brokerd_protocol::{DEFAULT_NAMESPACE, Error, Request, VERSION, error};
use rustix::process::geteuid;

use super::handshake::Applicant;
use super::namespace::Namespace;
use crate::config::{Credentials, Members};
use crate::store::ring_version;
use brokerd_core::{Access, Peer};

/// How many namespaces a refusal names, which has to fit in a first frame.
const NAMED_NAMESPACES: usize = 5;

/// Older gVisor gives the asker's own ids for a peer's, so everyone would pass for an operator.
///
/// That is safe only where the mode of the socket's file admits nobody else.
pub(super) fn check_identified(
    who: &Credentials,
    namespaces: &[Namespace],
    is_private: bool,
) -> Result<(), Error> {
    let has_lists = |namespace: &Namespace| *namespace.members() != Members::default();
    if who.pid == std::process::id() && (is_private || namespaces.iter().any(has_lists)) {
        return Err(error!(
            Denied,
            "this kernel does not tell the daemon who connects; upgrade the sandbox, or run \
             `brokerd` yourself with a socket file and no access lists"
        ));
    }
    Ok(())
}

/// Refuses someone whom no namespace admits, in words that tell nothing about the daemon.
pub(super) fn check_known(who: &Credentials, namespaces: &[Namespace]) -> Result<(), Error> {
    if namespaces.iter().all(|namespace| namespace.members().access_of(who).is_none()) {
        return Err(error!(
            Denied,
            "this daemon does not admit user {}; have it listed in the daemon's config, or start \
             your own daemon",
            who.uid
        ));
    }
    Ok(())
}

/// Reads a `hello`. Returns its id too, under which it must be answered either way.
///
/// With `takes_keys`, whoever gives an arena's key for the namespace counts as the daemon's user.
/// That is a process which was a client before it changed its user, or a fork of one.
pub(super) fn examine(
    frame: &[u8],
    who: &Credentials,
    namespaces: &[Namespace],
    takes_keys: bool,
) -> (u64, Result<Applicant, Error>) {
    let (id, request) = Request::decode(frame);
    let examine = || {
        let Request::Hello(hello) = request? else {
            return Err(error!(Protocol, "the first frame must be a hello"));
        };
        if hello.version == 0 {
            return Err(error!(
                Protocol,
                "there is no protocol version 0; this daemon speaks 1 to {VERSION}"
            ));
        }
        if hello.name.len() > MAX_NAME_BYTES {
            return Err(error!(
                Invalid,
                "the client's name has {} bytes; shorten it to {MAX_NAME_BYTES}",
                hello.name.len()
            ));
        }
        let (mut name, mut credentials) =
            (hello.namespace.unwrap_or(DEFAULT_NAMESPACE), who.clone());
        if takes_keys
            && let Some(opened) = namespaces.iter().find(|it| it.key().as_deref() == Some(name))
        {
            (name, credentials.uid) = (opened.name(), geteuid().as_raw());
        }
        let (namespace, access) = find_namespace(name, &credentials, namespaces)?;
        let rings = hello.map && hello.ring_version == ring_version();
        let mapped = hello.map && access != Access::Monitor;
        let peer = Peer {
            name: hello.name.into(),
            pid: who.pid,
            uid: who.uid,
            mapped,
            rings: rings && mapped,
        };
        let version = hello.version.min(VERSION);
        Ok(Applicant { peer, credentials, version, namespace, access })
    };
    (id, examine())
}

/// Only an operator can tell a namespace that does not exist from one that does not admit them.
fn find_namespace(
    name: &str,
    who: &Credentials,
    namespaces: &[Namespace],
) -> Result<(usize, Access), Error> {
    let index = namespaces.iter().position(|namespace| namespace.name() == name);
    if let Some(found) = index.and_then(|at| Some((at, namespaces[at].members().access_of(who)?))) {
        return Ok(found);
    }
    let name: String = name.chars().take(MAX_NAME_BYTES).collect();
    let advice = "choose one with --namespace or BROKERD_NAMESPACE";
    if !who.is_operator() {
        return Err(error!(Denied, "no namespace {name:?} admits user {}; {advice}", who.uid));
    }
    let named = namespaces.iter().take(NAMED_NAMESPACES);
    let names: Vec<String> = named.map(|namespace| format!("{:?}", namespace.name())).collect();
    let more = if namespaces.len() > NAMED_NAMESPACES { " and more" } else { "" };
    let names = names.join(", ");
    Err(error!(NotFound, "there is no namespace {name:?}; this daemon has {names}{more}; {advice}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_private_daemon_refuses_a_peer_that_the_kernel_does_not_identify() {
        let of = |pid| Credentials { pid, uid: geteuid().as_raw(), groups: Vec::new() };
        let (unknown, known) = (of(std::process::id()), of(std::process::id() + 1));
        assert!(check_identified(&unknown, &[], true).is_err());
        assert!(check_identified(&unknown, &[], false).is_ok());
        assert!(check_identified(&known, &[], true).is_ok());
    }
}
