"""Pipes and a manager's queues, from `multiprocessing` or from our stand-in for it."""

import importlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from . import forks, payload, timing

ENVIRONMENTS = 4


def time_round_trips(send: payload.Put, receive: payload.Get, size: int) -> None:
    next_message = itertools.cycle(payload.prepared([size], 64)).__next__

    def round_trip(_: int) -> None:
        send(message := next_message())
        if receive() != message:
            raise ValueError(f"did not get {message!r} back")

    timing.latency(round_trip)


def round_trip(mp: Any, size: int) -> None:
    ours, theirs = mp.Pipe()

    def echo() -> None:
        while True:
            theirs.send(theirs.recv())

    forks.run([echo, lambda: time_round_trips(ours.send, ours.recv, size)])


def stream(mp: Any, size: int) -> None:
    reader, writer = mp.Pipe()

    def produce() -> None:
        send = payload.sender(writer.send, size, copies=True)
        for sequence in itertools.count():
            send(sequence)

    def consume() -> None:
        timing.rate(lambda sequence: payload.check(reader.recv(), size, sequence), warm_up=12)

    forks.run([produce, consume])


def manager(mp: Any, size: int) -> None:
    queue = mp.Manager().Queue()
    time_round_trips(queue.put, queue.get, size)


def environments(mp: Any, side: int) -> None:
    """An environment's step only fills its image, so this is the most that a pipe can matter."""
    import gymnasium as gym

    class Fill(gym.Env[Any, Any]):
        observation_space = gym.spaces.Box(0, 255, (side, side, 3), np.uint8)
        action_space = gym.spaces.Discrete(256)

        def reset(self, **_: Any) -> tuple[Any, ...]:
            return self.step(0)[0], {}

        def step(self, action: Any) -> tuple[Any, ...]:
            return np.full((side, side, 3), action, np.uint8), 1.0, False, False, {}

    context = "fork" if mp.__name__ == "multiprocessing" else "brokerd-fork"
    vector = gym.vector.AsyncVectorEnv([Fill] * ENVIRONMENTS, shared_memory=False, context=context)
    vector.reset()

    def step(sequence: int) -> None:
        actions = (np.arange(ENVIRONMENTS) + sequence) % 256
        if (vector.step(actions)[0][:, -1, -1, -1] != actions).any():
            raise ValueError(f"the images of step {sequence} do not show {actions}")

    timing.rate(step, each=ENVIRONMENTS)


PATTERNS: dict[str, Callable[[Any, int], None]] = {
    "round-trip": round_trip,
    "stream": stream,
    "manager": manager,
    "environments": environments,
}

if __name__ == "__main__":
    job = timing.job()
    PATTERNS[job.pattern](importlib.import_module(job.package), job.size)
