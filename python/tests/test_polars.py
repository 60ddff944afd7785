"""polars frames and series take Arrow's path, and keep their types."""

import brokerd
import numpy as np
import pytest
from support import MIB, assert_drains, finish, in_arena

pl = pytest.importorskip("polars")
pytestmark = pytest.mark.usefixtures("daemon")

ROWS = 50_000


@pytest.fixture(scope="module")
def frame():
    number = pl.col("number")
    text = number.cast(pl.String)
    return pl.DataFrame({"number": np.arange(ROWS)}).with_columns(
        gaps=pl.when(number % 3 == 0).then(number),
        flag=number % 2 == 0,
        text=text + " is long enough to be out of line",
        binary=text.cast(pl.Binary),
        category=(number % 5).cast(pl.String).cast(pl.Categorical),
        enum=(number % 2).cast(pl.String).cast(pl.Enum(["1", "0", "unused"])),
        moment=number.cast(pl.Datetime("ms", "UTC")),
        time=number.cast(pl.Time),
        decimal=number.cast(pl.Decimal(20, 2)),
        nothing=None,
        list=pl.concat_list(number, number),
        struct=pl.struct(number, text.alias("text")),
        enums=pl.concat_list((number % 2).cast(pl.String).cast(pl.Enum(["1", "0"]))),
        array=pl.concat_arr(number, number),
    )


def through_a_queue(item):
    """What arrives, and the size of its payload."""
    q = brokerd.Queue()
    q.put(item)
    size = q.info()["bytes"]
    return q.get(), size


def is_in_place(series):
    return in_arena(series.to_numpy(allow_copy=False))


def test_a_frame_arrives_in_place(frame):
    got = through_a_queue({"frame": frame})[0]["frame"]
    assert got.schema == frame.schema and got.equals(frame)
    assert is_in_place(got["number"])
    del got
    assert_drains()


@pytest.mark.parametrize("name", ["", "named"])
def test_a_series_arrives_in_place_and_a_write_stays_private(name):
    series = pl.Series(name, np.arange(ROWS))
    stored = brokerd.put(series)
    got = brokerd.get(stored)
    assert got.name == name and is_in_place(got)
    got[0] = 7
    assert brokerd.get(stored).equals(series)


@pytest.mark.parametrize("rows", [0, 5, ROWS // 10])
def test_a_slice_travels_small(frame, rows):
    piece = frame.slice(ROWS - rows, rows)
    (got, size), whole = through_a_queue(piece), through_a_queue(frame)[1]
    assert got.schema == frame.schema and got.equals(piece)
    assert size < whole * (rows / ROWS + 0.01)
    assert rows < 100 or is_in_place(got["number"])


def test_chunks_that_were_cut_from_one_buffer_travel_once():
    frame = pl.DataFrame({"x": np.arange(MIB // 8)})
    chunked = pl.concat(frame.iter_slices(1024), rechunk=False)
    got, size = through_a_queue(chunked)
    assert got.equals(frame) and size < 1.1 * MIB


def test_what_arrow_cannot_express_keeps_its_type():
    frame = pl.DataFrame({"wide": pl.Series(np.arange(ROWS)).cast(pl.Int128)})
    for sent in [frame, frame.cast(pl.Int64).rename({"wide": ""})]:
        got = through_a_queue(sent)[0]
        assert got.schema == sent.schema and got.equals(sent)


def test_a_frame_travels_without_pyarrow(programs):
    source = """
        import sys
        sys.modules["pyarrow"] = None
        import brokerd, polars
        frame = polars.DataFrame({"x": range(100_000)})
        print(brokerd.get(brokerd.put(frame)).equals(frame))
    """
    assert programs.run(source) == "True"


def test_a_forked_child_needs_no_thread_pool(frame, start):
    inbox, outbox = brokerd.Queue(), brokerd.Queue()
    sent = [frame, frame[ROWS // 2 :], pl.concat([frame, frame])]
    inbox.put(sent)
    finish(start(lambda: outbox.put([*inbox.get(), *sent])))
    assert all(map(pl.DataFrame.equals, outbox.get(), sent * 2))
