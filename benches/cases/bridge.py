"""A stream from one daemon to another through JetStream, beside programs that use it directly."""

import json
from functools import partial

from harness.model import CPU, MEMORY, MIB, RATE, Case, Metric, Target, bandwidth
from harness.processes import Figures
from harness.trial import Trial

from .rust import depth, workers

DIRECT, WITHOUT_IDS = "async-nats", "async-nats-no-ids"

CONFIG = """
socket = "{socket}"
nats.servers = ["{server}"]
streams = {{ storage = "memory", max_messages = {ahead} }}
{direction} = [{{ queue = "out", window = {window} }}]
"""


def start_nats(trial: Trial, max_payload: int) -> str:
    config = trial.directory / "nats.conf"
    config.write_text(
        f'listen: "127.0.0.1:-1"\nmax_payload: {max_payload}\nports_file_dir: "."\n'
        'jetstream { store_dir: ".", max_memory_store: 4GB }\n'
    )
    server = trial.start(trial.tools.nats_server, "--config", config)
    ports = trial.directory / f"nats-server_{server.pid}.ports"
    trial.wait_until(lambda: ports.exists() and ports.stat().st_size > 0)
    return str(json.loads(ports.read_text())["nats"][0])


def bridged(size: int, max_payload: int, trial: Trial) -> Figures:
    """Each end has a worker, a daemon and a bridge."""
    server = start_nats(trial, max_payload)
    bounds = {"window": depth(size), "ahead": 4 * depth(size)}
    for direction, role in (("export", "produce"), ("import", "consume")):
        trial.socket = trial.directory / f"{direction}.sock"
        trial.start_brokerd()
        config = trial.directory / f"{direction}.toml"
        config.write_text(
            CONFIG.format(socket=trial.socket, server=server, direction=direction, **bounds)
        )
        worker = workers(trial, trial.socket, "brokerd-ack", size)(role=role)
        trial.start(trial.tools.bridge, "--config", config)
    return trial.measure(worker)


def direct(size: int, max_payload: int, trial: Trial, *, ids: bool) -> Figures:
    job = {"transport": "jetstream", "size": size, "depth": depth(size), "count": int(ids)}
    start = partial(trial.start_rust, "direct", address=start_nats(trial, max_payload), **job)
    start(role="produce")
    return trial.measure(start(role="consume"))


def case(name: str, title: str, speed: Metric, size: int, max_payload: int) -> Case:
    contenders = {"brokerd": partial(bridged, size, max_payload)}
    targets = [Target(speed, WITHOUT_IDS)]
    # A payload that has all of the server's limit leaves no room for an id.
    if size < max_payload:
        contenders[DIRECT] = partial(direct, size, max_payload, ids=True)
        targets.insert(0, Target(speed, DIRECT, at_least=0.8))
    contenders[WITHOUT_IDS] = partial(direct, size, max_payload, ids=False)
    return Case("rust", name, title, contenders, [speed, CPU, MEMORY], targets)


CASES = [
    case("bridge-64b", "64 B through JetStream, each acknowledged", RATE, 64, MIB),
    case("bridge-1mib", "1 MiB, with a max_payload of 2 MiB", bandwidth(MIB), MIB, 2 * MIB),
    case("bridge-objects", "1 MiB, through the object store", bandwidth(MIB), MIB, MIB),
]
