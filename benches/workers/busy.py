"""The user's own work: computes without a pause, and counts how far it has come."""

import itertools
import sys

from harness.tally import open_slot


def main() -> None:
    tally = open_slot(sys.argv[1], int(sys.argv[2]))
    for tally[0] in itertools.count(1):
        sum(range(1000))


if __name__ == "__main__":
    main()
