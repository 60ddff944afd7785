"""Keepers start and end the processes of actors. The daemon decides when, on a queue of orders.

A process has one for the actors that it has created, and each pool has one for those of its tasks
that need a process of their own.
"""

import contextlib
import os
import pickle
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from .. import _children, _connection, _native, _private
from .._errors import ActorDied, BrokerError, Disconnected, NotFound
from .._native import Client, Ref
from .._queue import Queue
from .._supervisor import Supervisor
from . import hardware, launch, surroundings
from .options import Settings

# How long an actor that was told to stop may take before it is killed, in seconds.
_GRACE = 5.0


class Address(NamedTuple):
    """What a submitter must know of a pool."""

    name: str
    # Each of its workers starts with this.
    environment: surroundings.Environment
    initializer: bytes | None
    # Its keeper's queue, unless it is known to have started its workers.
    orders: int | None = None


class Plan(NamedTuple):
    """What each process of an actor starts with."""

    environment: surroundings.Environment
    # Its tasks go there, and its resources come from there.
    pool: Address | None
    settings: Settings
    # `None` if it is only the process of one task.
    is_async: bool | None


class Design(NamedTuple):
    """What the daemon is told of an actor."""

    label: str
    about: Ref[Any]
    # Its code and its arguments.
    constructor: tuple[Ref[Any], Ref[Any]]
    # The arguments that are references, which must be ready before it takes any resources.
    inputs: list[int]
    plan: Plan


class _Orders(_native.Endpoint[bytes]):
    """A queue on a connection of its own, so that waiting on it does not slow the calls."""

    def __init__(self, origin: _connection.Origin) -> None:
        self.held = _native.Client(*origin[:2], "keeper").queue(None, {})

    def _reopen(self) -> _native.Handle:
        self._bind(self.held)
        return self.held


class _Keeper:
    def __init__(self, client: Client, orders: _Orders) -> None:
        self._client, self._orders = client, orders
        self._plans: dict[int, Plan] = {}
        self._timers: dict[int, threading.Timer] = {}
        self._supervisor = Supervisor(None, daemonic=False)
        self._supervisor.watch(self._report)
        self.is_idle = threading.Event()
        threading.Thread(target=self._serve, name="brokerd-keeper", daemon=True).start()

    def create(self, design: Design) -> Ref[Any]:
        label, about, constructor, inputs, plan = design
        needs = plan.settings.needs(default_cpus=0)
        # The order to start may come before the answer.
        self._plans[about.handle] = plan
        try:
            actor = _native.create_actor(
                about,
                label,
                self._orders.held,
                constructor,
                inputs,
                name=plan.settings.name,
                get_if_exists=plan.settings.get_if_exists,
                detached=plan.settings.lifetime == "detached",
                max_restarts=plan.settings.max_restarts,
                needs=(plan.pool.name, needs) if plan.pool and needs else None,
            )
        except (BrokerError, ValueError):
            self._forget(about.handle)
            raise
        if actor != about:
            self._forget(about.handle)
        return actor

    def _serve(self) -> None:
        with contextlib.suppress(Disconnected):
            while True:
                verb, actor, gpus = self._orders.get().split(b" ")
                self._obey(verb, int(actor), gpus)
        for child in self._supervisor.retire():
            child.kill()
        self.is_idle.set()

    def _obey(self, verb: bytes, actor: int, gpus: bytes) -> None:
        child = self._supervisor.children.get(actor)
        match verb:
            case b"start":
                self._start(actor, self._plans[actor], gpus)
            case b"kill" if child:
                child.process.kill()
            case b"stop" if child and actor not in self._timers:
                timer = self._timers[actor] = threading.Timer(_GRACE, child.process.kill)
                timer.daemon = True
                timer.start()
            case b"forget":
                self._forget(actor)

    def _start(self, actor: int, plan: Plan, gpus: bytes) -> None:
        self._cancel_timer(actor)
        environment = hardware.with_threads(plan.environment, plan.settings.num_cpus or 1)
        context = launch.Interpreters(environment | ({hardware.GPU_VARIABLE: gpus} if gpus else {}))
        pool = plan.pool and plan.pool._replace(environment={})
        work = self._client.origin, actor, plan._replace(environment={}, pool=pool)
        try:
            self._supervisor.start(actor, None, _serve_actor, *work, context=context)
        except Exception as error:
            self._supervisor.forget(actor)
            _native.actor_exited(self._client, actor, f"could not be started: {error}")

    def _report(self, actor: int) -> None:
        fate = self._supervisor.children[actor].fate()
        self._supervisor.forget(actor)
        self._cancel_timer(actor)
        with contextlib.suppress(Disconnected):
            _native.actor_exited(self._client, actor, fate)

    def _cancel_timer(self, actor: int) -> None:
        if timer := self._timers.pop(actor, None):
            timer.cancel()

    def _forget(self, actor: int) -> None:
        self._cancel_timer(actor)
        self._plans.pop(actor, None)
        if not self._plans:
            self.is_idle.set()


class PoolKeeper(_Keeper):
    """Its connection is the pool's, so all that it keeps ends when that is closed."""

    def __init__(
        self, origin: _connection.Origin, pool: Address, staff: Callable[[], None]
    ) -> None:
        orders = _Orders(origin)
        self.client, self._staff = orders.held.client, staff
        self.address = pool._replace(orders=orders.held.number)
        # A member without slots, so that tasks wait while workers start or are replaced.
        self._anchor = _native.Worker(self.client, [], pool.name, 0, orders.held)
        super().__init__(self.client, orders)

    def close(self) -> None:
        for child in self._supervisor.retire():
            child.kill()
        self.client.close()

    def _obey(self, verb: bytes, actor: int, gpus: bytes) -> None:
        if verb == b"staff":
            return self._staff()
        if verb == b"start":
            try:
                [settings] = _native.fetch([_native.ref_by_handle(self.client, actor)], True, None)
            except NotFound:
                return _native.actor_exited(self.client, actor, "is no longer wanted")
            self._plans[actor] = Plan(self.address.environment, self.address, settings, None)
        super()._obey(verb, actor, gpus)


def ask_for_workers(client: Client, orders: int) -> None:
    """Has a pool of another process start its workers. If it has gone, the tasks will say so."""
    with contextlib.suppress(NotFound):
        Queue[bytes]._around(client.queue_by_handle(orders, 0), None).put(b"staff 0 ")


def _serve_actor(origin: _connection.Origin, actor: int, plan: Plan) -> None:
    # That module needs this one, and only workers need it.
    from .actor_worker import serve

    serve(origin, actor, plan)


_lock = threading.Lock()
_keepers: dict[Client, _Keeper] = {}


def _keeper_for(client: Client) -> _Keeper:
    with _lock:
        for ended in [it for it in _keepers if not it.is_connected()]:
            del _keepers[ended]
        if client not in _keepers:
            _keepers[client] = _Keeper(client, _Orders(client.origin))
        return _keepers[client]


def create(client: Client, design: Design) -> Ref[Any]:
    """Returns the reference of the actor, or of the one that has its name."""
    # On a private daemon, nobody could find it once the program has ended.
    if design.plan.settings.lifetime != "detached" or _private.is_private(client):
        return _keeper_for(client).create(design)
    ours, theirs = _children.duplex_pipe()
    with ours:
        with theirs:
            launch.detach(
                design.plan.environment, _keep_detached, theirs, client.origin, pickle.dumps(design)
            )
        try:
            # Under gevent, this lets other greenlets run.
            ours.poll(None)
            outcome = ours.recv()
        except EOFError:
            raise ActorDied(f"the keeper of the {design.label} actor died as it started") from None
    if isinstance(outcome, Exception):
        raise outcome
    return _native.ref_by_handle(client, outcome)


def _keep_detached(creator: Connection, origin: _connection.Origin, design: bytes) -> None:
    """The whole life of the process that keeps a detached actor in its creator's place."""
    keeper = _keeper_for(_connection.client_at(origin))
    try:
        creator.send(keeper.create(pickle.loads(design)).handle)
    except Exception as error:
        creator.send(error)
    creator.close()
    keeper.is_idle.wait()


def _reset() -> None:
    global _lock
    _lock = threading.Lock()
    _keepers.clear()


os.register_at_fork(after_in_child=_reset)
