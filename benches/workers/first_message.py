"""Reports when, on the monotonic clock, a child's first message arrived over `MODULE.Queue`.

It imports nothing more, since whatever all contenders pay would hide the difference between them.
"""

import multiprocessing
import signal
import sys
import time


def main() -> None:
    multiprocessing.set_start_method("fork")
    queue = __import__(sys.argv[1], fromlist=["Queue"]).Queue()
    multiprocessing.Process(target=queue.put, args=(b"first",)).start()
    if (message := queue.get()) != b"first":
        raise ValueError(f"got {message!r}")
    print(f'{{"clock": {time.monotonic()}}}', flush=True)
    signal.pause()


if __name__ == "__main__":
    main()
