"""Makes a queue, fills it with arrays and empties it, once, with only the imports done before."""

import importlib

from . import timing
from .channels import CHANNELS


def main() -> None:
    job = timing.job()
    importlib.import_module(job.package)

    def burst() -> int:
        channel = CHANNELS[job.channel](job, "out")
        receive, send = channel.receiver(), channel.sender()
        for step in (send, receive):
            for sequence in range(channel.depth):
                step(sequence)
        # The clock stops before anything is torn down.
        kept.extend([channel, receive, send])
        return channel.depth

    kept: list[object] = []
    timing.once(burst)


if __name__ == "__main__":
    main()
