"""Which process the kernel kills when memory runs out."""

import contextlib

# In thousandths of the memory. The kernel then counts a worker as half of the memory larger than it
# is: it goes before the daemon, but not before an unrelated process that has taken nearly all.
_HANDICAP = 500
_MAX_ADJUSTMENT = 1000


def prefer_this_process() -> None:
    """Called by a worker as it starts, since its death loses far less than the daemon's would."""
    # Some sandboxes have no such file, or do not let it be written.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "r+b", 0) as setting:
        inherited = int(setting.read())
        setting.seek(0)
        setting.write(b"%d" % min(max(inherited, 0) + _HANDICAP, _MAX_ADJUSTMENT))
