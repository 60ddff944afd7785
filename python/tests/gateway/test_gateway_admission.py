"""Who may use the gateway: other users of the machine, and holders of tokens or certificates."""

import contextlib
import os
import pwd
import signal
import socket
import subprocess

import brokerd
import pytest
import tritonclient.grpc as triton
from brokerd._gateway.owners import owner_of
from gateway_support import COMMAND, Gateway, brief, fails, inputs
from support import DEADLINE, Daemon, wait_until

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

MEMBER, READER, STRANGER = 61_001, 61_002, 61_003
TOKEN = "0123456789abcdef"

# For each line `UID`, a new client of that user tries every method. For `again`, the last client
# sends one more request on its stream.
VISITOR = """
    import os, queue, sys
    import grpc, numpy as np, tritonclient.grpc as triton

    x = [triton.InferInput("x", [1], "INT64").set_data_from_numpy(np.array([1]))]

    def outcome(attempt):
        try:
            return "ok" if attempt() else "no"
        except triton.InferenceServerException as error:
            return (error.status() or "refused").removeprefix("StatusCode.")
        except grpc.RpcError as error:
            return error.code().name

    def on_stream():
        client.async_stream_infer("echo", x)
        return answer()

    def answer():
        if isinstance(given := answers.get(timeout=60), Exception):
            raise given
        return given

    def new_stream():
        client.start_stream(lambda result, error, to=answers: to.put(error or result))
        try:
            client.async_stream_infer("echo", x)
        except triton.InferenceServerException:
            pass  # The stream has ended already, and its answer says why.
        return answer()

    for line in sys.stdin:
        if line == "again\\n":
            print(outcome(on_stream))
            continue
        os.seteuid(0)
        os.seteuid(int(line))
        own_connection = [("grpc.use_local_subchannel_pool", 1)]
        client = triton.InferenceServerClient(sys.argv[1], channel_args=own_connection)
        answers = queue.Queue()
        attempts = [
            client.is_server_ready,
            lambda: client._channel.unary_unary("/grpc.health.v1.Health/Check")(b""),
            client.get_server_metadata,
            lambda: client.is_model_ready("echo"),
            lambda: client.get_model_metadata("echo"),
            lambda: client.get_model_config("echo"),
            lambda: client.infer("echo", x),
            new_stream,
        ]
        print(*sorted({outcome(attempt) for attempt in attempts}))
"""


@pytest.fixture
def config(default_socket):
    return default_socket.with_name("brokerd.toml")


@pytest.fixture
def daemon(config, monkeypatch):
    config.write_text("")
    daemon = Daemon(config.with_name("test.sock"), "64MiB", "--config", config)
    monkeypatch.setenv("BROKERD_SOCKET", daemon.socket)
    brokerd.connect(daemon.socket)
    yield daemon
    brokerd.disconnect()
    daemon.kill()


@pytest.fixture
def visit(gateway, programs):
    visitor = programs.start(VISITOR, gateway.address)

    def visit(who):
        print(who, file=visitor.stdin, flush=True)
        return visitor.stdout.readline().strip() or visitor.stderr.read()

    return visit


@needs_root
def test_only_the_members_of_the_namespace_are_admitted(visit, daemon, config):
    def reload(lists):
        config.write_text(f"[namespaces.default]\n{lists}")
        daemon.process.send_signal(signal.SIGHUP)

    nobody = pwd.getpwnam("nobody")
    assert [visit(uid) for uid in (MEMBER, nobody.pw_uid)] == ["PERMISSION_DENIED"] * 2
    assert brokerd.Service("echo").info()["done"] == 0
    assert visit(0) == "ok"

    reload(f"users = [{MEMBER}]\nreaders = [{READER}]\ngroups = [{nobody.pw_gid}]")
    wait_until(lambda: visit(nobody.pw_uid) == "ok")
    assert [visit(uid) for uid in (STRANGER, READER)] == ["PERMISSION_DENIED"] * 2
    assert visit(MEMBER) == visit("again") == "ok"

    reload("")
    wait_until(lambda: visit("again") == "refused")


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_only_an_open_connection_has_an_owner(host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener:
        server = listener.getsockname()[:2]
        with socket.create_connection(server) as connection:
            client = connection.getsockname()[:2]
            assert owner_of(client, server) == os.geteuid()
        # The kernel still has that socket, and would call it root's.
        assert owner_of(client, server) is None
        assert owner_of(server, (host, 1)) is None


def test_the_gateway_serves_ipv6(serve, programs):
    with contextlib.closing(Gateway(programs, host="[::1]")) as gateway:
        assert gateway.infer("echo", {"x": 1}).as_numpy("x") == 1


@pytest.fixture
def token_file(tmp_path):
    path = tmp_path / "token"
    path.touch(0o600)
    path.write_text(f"{TOKEN}\n")
    return path


def test_a_token_is_needed_for_all_but_liveness(serve, programs, token_file):
    with contextlib.closing(Gateway(programs, "--token-file", token_file)) as gateway:
        assert gateway.client.is_server_live()
        for wrong in (None, "", TOKEN, "Bearer ", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}0"):
            headers = {} if wrong is None else {"authorization": wrong}
            with fails("UNAUTHENTICATED", "Bearer TOKEN"):
                gateway.infer("echo", {}, headers=headers)
        with fails("UNAUTHENTICATED"):
            gateway.client.get_model_metadata("echo")
        assert gateway.stream().get().status() == "StatusCode.UNAUTHENTICATED"
        gateway.client.stop_stream()
        assert brokerd.Service("echo").info()["done"] == 0

        headers = {"authorization": f"Bearer {TOKEN}"}
        assert gateway.infer("echo", {"x": 1}, headers=headers).as_numpy("x") == 1
        stream = gateway.stream(headers=headers)
        stream.send("echo", {"x": 2})
        assert brief(stream.get()) == ("", 2, True)


def certificate(directory, name):
    """The files of a certificate that is its own authority, and of its key."""
    files = str(directory / f"{name}.pem"), str(directory / f"{name}.key")
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    outputs = ["-out", files[0], "-keyout", files[1]]
    subprocess.run([*command.split(), *names, *outputs], check=True, capture_output=True)
    return files


def test_tls_admits_the_clients_that_the_authority_has_signed(serve, programs, tmp_path):
    server, friend, stranger = (certificate(tmp_path, it) for it in ("server", "friend", "other"))
    flags = ["--tls-cert", server[0], "--tls-key", server[1]]

    def infer(gateway, chain=None, key=None):
        with triton.InferenceServerClient(
            gateway.address, False, True, server[0], key, chain
        ) as it:
            return it.infer("echo", inputs({"x": 1}), client_timeout=DEADLINE).as_numpy("x")

    with contextlib.closing(Gateway(programs, *flags, "--tls-client-ca", friend[0])) as gateway:
        assert infer(gateway, *friend) == 1
        for refused in (
            lambda: infer(gateway),
            lambda: infer(gateway, *stranger),
            lambda: gateway.infer("echo", {}),
        ):
            with fails("UNAVAILABLE"):
                refused()
    with contextlib.closing(Gateway(programs, *flags)) as gateway:
        assert infer(gateway) == 1


def test_flags_that_would_not_protect_are_refused(programs, token_file, tmp_path):
    short, public = tmp_path / "short", tmp_path / "public"
    short.touch(0o600)
    public.write_text(TOKEN)
    public.chmod(0o644)
    # With no daemon, the gateway would end before it listened even if it took these flags.
    for args, text in [
        (["--listen", "0.0.0.0:0"], "could call every service"),
        (["--listen", "0.0.0.0:0", "--tls-cert", short, "--tls-key", short], "could call every"),
        (["--open", "--token-file", token_file], "--open admits anyone"),
        (["--tls-client-ca", short], "needs both"),
        (["--tls-cert", short, "--tls-key", short], "cannot serve TLS"),
        (["--token-file", short], "one word of 16"),
        (["--token-file", public], "chmod o-r"),
        (["--token-file", tmp_path / "none"], "cannot read"),
    ]:
        process = programs.start(COMMAND, "gateway", "--listen", "127.0.0.1:0", *args)
        errors = process.communicate(timeout=DEADLINE)[1]
        assert process.returncode == 2 and text in errors and "Traceback" not in errors, errors


@needs_root
@pytest.mark.parametrize("flag", ["--open", "--token-file"])
def test_another_address_is_served_when_it_is_asked_for(serve, programs, token_file, flag):
    # The gateway and its client, a stranger, have a network of their own with only loopback in it.
    program = f"""
        import ctypes, fcntl, os, socket, struct, subprocess, sys

        CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1
        assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
        fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))

        import tritonclient.grpc as triton

        command = [sys.executable, "-m", "brokerd", "gateway", "--listen", "0.0.0.0:8001"]
        gateway = subprocess.Popen(command + sys.argv[1:], stderr=subprocess.PIPE, text=True)
        print(gateway.stderr.readline(), gateway.stderr.readline())
        os.seteuid({STRANGER})
        client = triton.InferenceServerClient("127.0.0.1:8001")
        print(client.is_model_ready("echo", headers={{"authorization": "Bearer {TOKEN}"}}))
        gateway.terminate()
    """
    output = programs.run(program, flag, *[token_file] * (flag != "--open"))
    assert "warning: without --tls-cert" in output and output.endswith("True")
