"""Finds which user of this machine is at the other end of a loopback connection."""

import os
import pwd
import socket
import struct
from ipaddress import ip_address

Address = tuple[str, int]

# These are from sock_diag(7).
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_TCP_ESTABLISHED = 1
_NO_COOKIE = b"\xff" * 8
# nlmsghdr: the length, the type and the flags.
_HEADER = struct.Struct("=IHH8x")
# inet_diag_req_v2: the family, the protocol, both ports, both addresses and the cookie.
_QUERY = struct.Struct("!BB6xHH16s16s4x8s")
# inet_diag_msg: the state, the user and the inode.
_ANSWER = struct.Struct("=xB62xII")


def owner_of(local: Address, remote: Address) -> int | None:
    """The user who owns the TCP socket at `local` that is connected to `remote`, if any."""
    source, destination = ip_address(local[0]), ip_address(remote[0])
    family = socket.AF_INET if source.version == 4 else socket.AF_INET6
    ends = local[1], remote[1], source.packed, destination.packed
    query = _QUERY.pack(family, socket.IPPROTO_TCP, *ends, _NO_COOKIE)
    header = _HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + query)
        answer = kernel.recv(4096)
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, uid, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # A socket that has been closed can be reported as root's. And where there is no such
    # connection, the kernel reports whichever socket listens on that port.
    return int(uid) if state == _TCP_ESTABLISHED and inode != 0 else None


def check_available(host: str) -> None:
    """Raise `OSError` if the kernel does not tell the owners of connections to `host`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with (
        socket.create_server((host, 0), family=family) as listener,
        socket.create_connection(listener.getsockname()[:2]) as probe,
    ):
        if owner_of(probe.getsockname()[:2], probe.getpeername()[:2]) != os.geteuid():
            raise OSError("the kernel does not report who owns a TCP socket")


def groups_of(uid: int) -> list[int]:
    """The groups that a login would give. The user database may be on the network, and slow."""
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        return []
    return os.getgrouplist(user.pw_name, user.pw_gid)
