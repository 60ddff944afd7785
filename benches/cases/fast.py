"""The safe ways should be fast too: claims, loans, large items and asyncio, beside simple tools.

Each case is one comparison, with no more contenders than that needs.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from harness.model import CPU, KIB, MEMORY, MIB, P50, P99, RATE, Case, Target, bandwidth

from . import conditions, python, rust
from .conditions import LEAST_SHARE, UNBOUNDED, crowd
from .languages import Language, Python, Rust
from .python import JOINABLE, STANDARD
from .rust import BLOCKING, CLAIMS, POLLING, SEQPACKET, SHAQ

_WHOLE = {case.name: case for case in [*rust.CASES, *python.CASES, *conditions.CASES]}


def _contenders(targets: Sequence[Target]) -> list[str]:
    names = [target.subject for target in targets] + [p for t in targets for p in t.peers]
    return list(dict.fromkeys(names))


def part_of(whole: str, name: str, title: str, *targets: Target) -> Case:
    """Those contenders of another case that the targets name."""
    case, first = _WHOLE[whole], targets[0].metric
    return replace(
        case,
        name=f"fast-{case.language}-{name}",
        title=f"{case.language.title()}, {title}",
        contenders={each: case.contenders[each] for each in _contenders(targets)},
        metrics=[first, *(metric for metric in case.metrics if metric != first)],
        targets=targets,
    )


def four_to_four(
    language: Language, name: str, title: str, target: Target, size: int = 64, **job: object
) -> Case:
    run = partial(crowd, 4, 4, language)
    return Case(
        language.name,
        f"fast-{language.name}-{name}",
        f"{language.name.title()}, {title}, 4 to 4",
        {each: partial(run, each, size=size, **job) for each in _contenders([target])},
        [RATE, LEAST_SHARE, CPU, MEMORY],
        [target],
    )


def times(factor: float, peer: str | Sequence[str], subject: str = "brokerd") -> Target:
    return Target(RATE, peer, at_least=factor, subject=subject)


CASES = [
    part_of("real-rust-8-to-8", "claims-8-to-8", "64 B claims, 8 to 8", times(3, "pipe", CLAIMS)),
    part_of("real-rust-1-to-8", "claims-1-to-8", "64 B claims, 1 to 8", times(3, "pipe", CLAIMS)),
    four_to_four(
        Rust(),
        "claimed-loans",
        "16 KiB loans, claimed, depth 64",
        times(4, SEQPACKET, "brokerd-loan-ack"),
        16 * KIB,
        depth=64,
    ),
    part_of(
        "rust-round-trip",
        "claims-round-trip",
        "64 B claims there and back",
        Target(P50, "pipe", at_most=1 / 4, subject=CLAIMS),
        # A pipe's reader sleeps at once. This one spins first, as brokerd's does.
        Target(P50, "shaq-blocking", subject=CLAIMS),
    ),
    part_of(
        "real-rust-busy-paced",
        "claims-busy",
        "1,000 round trips a second beside two busy processes",
        Target(P99, "pipe", at_most=3, subject=CLAIMS),
        Target(P99, "pipe", at_most=3),
    ),
    part_of("rust-64b", "gets", "plain gets of 64 B, 1 to 1", times(1, SHAQ)),
    part_of(
        "real-rust-8-to-8", "unbounded", "an unbounded queue, 8 to 8", times(1.5, "pipe", UNBOUNDED)
    ),
    part_of("rust-4kib", "loans", "4 KiB loans, 1 to 1", times(1, POLLING, "brokerd-loan")),
    four_to_four(Python(), "claims", "`with q.claim()`", times(8, STANDARD, CLAIMS)),
    four_to_four(
        Python(), "joinable", "`get` and `task_done`", times(8, JOINABLE, "brokerd-joinable")
    ),
    four_to_four(Python(), "asyncio", "`await q.get()`", times(3, STANDARD, "brokerd-asyncio")),
    four_to_four(
        Python(), "arrays", "16 KiB arrays, depth 64", times(8, STANDARD), 16 * KIB, depth=64
    ),
    four_to_four(
        Python(),
        "mixed",
        "64 B items, with a 16 KiB array as every 50th",
        times(10, STANDARD),
        16 * KIB,
        sizes=[64] * 49 + [16 * KIB],
        depth=rust.depth(64),
    ),
    four_to_four(Python(), "priority", "varied priorities", times(1, STANDARD, "brokerd-priority")),
    # This is what plain gets reached before claims shared their path.
    four_to_four(Python(), "gets", "plain gets of 64 B", times(33, STANDARD)),
    part_of(
        "python-loan-1mib",
        "loans",
        "1 MiB loans, 1 to 1",
        Target(bandwidth(MIB), BLOCKING, at_least=0.95),
    ),
]
