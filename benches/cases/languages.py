"""The same patterns in Rust and in Python, each with its language's blocking peers."""

from collections.abc import Callable, Sequence
from subprocess import Popen
from typing import Literal, Protocol

from harness.trial import Trial

from . import python, rust
from .rust import BLOCKING

Pattern = Literal["stream", "round-trip"]


class Language(Protocol):
    name: Literal["rust", "python"]
    relayed: Sequence[str]
    """Our contenders whose small messages pass through the daemon one by one."""
    competing: Sequence[str]
    """Peers whose consumers can share a queue."""
    dealing: Sequence[str]
    """Peers whose consumers cannot, so that producers deal messages to them in turn."""
    quick: Sequence[str]
    """Peers for small round trips."""
    roomy: Sequence[str]
    """Peers for large messages."""

    def start_pair(
        self, trial: Trial, contender: str, pattern: Pattern, size: int = 64, **job: object
    ) -> Popen[bytes]:
        """Starts both ends, and returns the process that keeps the time."""

    def start_crowd(
        self, trial: Trial, contender: str, producers: int, consumers: int, size: int, **job: object
    ) -> None:
        """Starts processes that count in the tally, where consumers come first."""

    def bursts(
        self, trial: Trial, contender: str, size: int, count: int
    ) -> Callable[[], Popen[bytes]]:
        """Gives a function that starts a client, which puts that many messages and gets them."""


class Rust(Language):
    name = "rust"
    relayed = (rust.CLAIMS,)
    competing = ("pipe",)
    dealing = (BLOCKING,)
    quick = ("pipe", BLOCKING)
    roomy = (BLOCKING,)

    def start_pair(
        self, trial: Trial, contender: str, pattern: Pattern, size: int = 64, **job: object
    ) -> Popen[bytes]:
        start = self._workers(trial, contender, size)
        other, timer = rust.STREAM if pattern == "stream" else rust.ROUND_TRIP
        start(role=other, **job)
        return start(role=timer, **job)

    def start_crowd(
        self, trial: Trial, contender: str, producers: int, consumers: int, size: int, **job: object
    ) -> None:
        start = self._workers(trial, contender, size)
        job |= {"producers": producers, "consumers": consumers, "dealt": contender in self.dealing}
        for role, count in [("drain", consumers), ("feed", producers)]:
            for index in range(count):
                start(role=role, index=index, **job)

    def bursts(
        self, trial: Trial, contender: str, size: int, count: int
    ) -> Callable[[], Popen[bytes]]:
        start = self._workers(trial, contender, size)
        return lambda: start(role="burst", depth=count)

    def _workers(self, trial: Trial, contender: str, size: int) -> Callable[..., Popen[bytes]]:
        transport = "brokerd-loan" if contender == "brokerd" else contender
        return rust.workers(trial, rust.prepare(transport, trial), transport, size)


class Python(Language):
    name = "python"
    relayed = ()
    competing = (python.STANDARD, "faster-fifo")
    dealing = ("pyzmq", BLOCKING)
    quick = (python.PIPE, "faster-fifo", "pyzmq", BLOCKING)
    roomy = ("faster-fifo", "pyzmq", BLOCKING)

    def start_pair(
        self, trial: Trial, contender: str, pattern: Pattern, size: int = 64, **job: object
    ) -> Popen[bytes]:
        self._prepare(trial, contender)
        return python.start(trial, "pair", contender, size, pattern=pattern, **job)

    def start_crowd(
        self, trial: Trial, contender: str, producers: int, consumers: int, size: int, **job: object
    ) -> None:
        self._prepare(trial, contender)
        job |= {"producers": producers, "consumers": consumers}
        python.start(trial, "crowd", contender, size, **job)

    def bursts(
        self, trial: Trial, contender: str, size: int, count: int
    ) -> Callable[[], Popen[bytes]]:
        self._prepare(trial, contender)
        package = python.MODULES[contender]
        return lambda: python.start(trial, "burst", contender, size, depth=count, package=package)

    def _prepare(self, trial: Trial, contender: str) -> None:
        python.prepare(contender, trial)
        if contender.startswith("brokerd"):
            trial.start_brokerd()


LANGUAGES: list[Language] = [Rust(), Python()]
