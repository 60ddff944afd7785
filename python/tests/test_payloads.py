"""What items look like on arrival, and how often they are copied."""

import collections
import contextlib
import copyreg
import subprocess
import tracemalloc

import brokerd
import numpy as np
import pyarrow as pa
import pytest
from support import (
    COMMANDS,
    MIB,
    ROOT,
    assert_drains,
    in_arena,
    live_bytes,
    place_in_arena,
    run_rust_example,
)

pytestmark = pytest.mark.usefixtures("daemon")

GRID = np.arange(6 * 70 * 80).reshape(6, 70, 80)
RECORDS = np.zeros(2000, [("id", ">u2"), ("position", "f4", (3,)), ("label", "U3")])
RECORDS["id"], RECORDS["label"] = np.arange(2000), "é"
ARRAYS = {
    "plain": GRID,
    "small": np.arange(3, dtype=np.int8),
    "empty": np.zeros((0, 3)),
    "0-d": np.array(2.5),
    "bool": GRID % 3 == 0,
    "half": GRID.astype(np.float16),
    "long double": GRID.astype(np.longdouble),
    "rows": GRID[::2, 1:],
    "reversed": GRID[::-1, :, ::-3],
    "transposed": GRID.transpose(1, 2, 0),
    "broadcast": np.broadcast_to(np.arange(700), (9, 700)),
    "fortran": np.asfortranarray(GRID),
    "big-endian": GRID.astype(">f8"),
    "structured": RECORDS,
    "field": RECORDS["position"],
    "dates": GRID.astype("datetime64[s]"),
    "text": GRID.astype("U7"),
    "read-only": np.frombuffer(bytes(range(256)) * 100, np.uint16),
    "objects": np.array([{"a": 1}, None, "text"], dtype=object),
    "masked": np.ma.masked_less(GRID, 5),
}
ARRAYS |= {f"strided {t}": GRID.astype(t)[..., ::2] for t in ["u1", "i2", "f4", "c16"]}


def through_a_queue(item):
    q = brokerd.Queue()
    q.put(item)
    return q.get()


@pytest.mark.parametrize(
    "item",
    [
        *(bytes([7]) * size for size in [0, 1, 512, 513, MIB]),
        bytearray(b"mutable"),
        None,
        True,
        -(1 << 100),
        "text \udcff",
        "long" * MIB,
        (1, [2.0, {"three": b"3"}]),
        list(range(100_000)),
        {"large": bytes(MIB), "set": {1}},
        collections.OrderedDict(a=1),
    ],
    ids=lambda item: type(item).__name__,
)
def test_values_keep_their_types(item):
    got = through_a_queue(item)
    assert type(got) is type(item) and got == item


def test_cycles_and_shared_references_survive():
    cycle = []
    cycle.append(cycle)
    got = through_a_queue(cycle)
    assert got[0] is got
    first, second = through_a_queue([GRID, GRID])
    assert first is second


def test_copyreg_is_honoured(monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, type(copyreg), lambda m: (str, (m.__name__,)))
    assert through_a_queue([copyreg]) == ["copyreg"]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", ARRAYS)
def test_arrays_keep_values_shape_and_type(name, nested):
    array = ARRAYS[name]
    got = through_a_queue({"deep": [(array,)]})["deep"][0][0] if nested else through_a_queue(array)
    assert (type(got), got.dtype, got.shape) == (type(array), array.dtype, array.shape)
    assert np.array_equal(got, array)
    assert got.flags.writeable and got.flags.aligned
    assert got.flags.fnc == array.flags.fnc
    assert in_arena(got) == (array.nbytes > 4096 and name != "masked")


@pytest.mark.parametrize("wrap", [lambda a: a, lambda a: {"x": a[::2]}, lambda a: [a.T]])
def test_the_arena_gets_the_only_copy(wrap):
    q, item = brokerd.Queue(), wrap(np.ones((2048, 1024)))
    tracemalloc.start()
    try:
        q.put(item)
        q.get()
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()


def test_arrow_tables_arrive_in_place():
    table = pa.table({"x": np.arange(100_000), "name": [str(n) for n in range(100_000)]})
    got = through_a_queue({"table": table})["table"]
    assert got.equals(table)
    assert all(in_arena(column.chunk(0).buffers()[-1].address) for column in got.columns)


def test_a_slice_keeps_its_payload_and_a_small_field_does_not():
    q = brokerd.Queue()
    q.put({"image": np.full(4 * MIB, 7, np.uint8), "labels": np.arange(1000)})
    batch = q.get()
    piece, labels = batch["image"][-10:], batch["labels"]
    del batch
    for _ in range(5):
        q.put(np.zeros(4 * MIB, np.uint8))
        q.get()
    assert piece.tolist() == [7] * 10 and live_bytes() >= 4 * MIB
    del piece
    assert_drains()
    assert labels.sum() == 499500


def test_a_shared_payload_is_copied_for_its_owner():
    q = brokerd.Queue()
    q.put(np.zeros(MIB))
    seen = q.peek()[0].item
    q.get()[:] = 1
    assert not seen.flags.writeable and not seen.any()


@pytest.mark.parametrize("dtype", ["float32", RECORDS.dtype])
def test_a_loan_is_never_copied(dtype):
    q = brokerd.Queue()
    with q.loan((100, 200), dtype, headers={"frame": "1"}) as array:
        array[:] = np.ones((), dtype)
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 0
    with pytest.raises(ValueError):
        array.flags.writeable = True
    message = q.get_message()
    got = message.item
    assert in_arena(got) and place_in_arena(got) == place_in_arena(array) and got.flags.writeable
    assert np.array_equal(got, np.ones((100, 200), dtype)) and message.headers == {"frame": "1"}
    del array, got, message
    assert_drains()


@pytest.mark.parametrize("derive", [lambda a: a[10:], lambda a: a.reshape(2, -1)[0], memoryview])
def test_a_surviving_view_of_a_loan_forces_a_copy(derive):
    q = brokerd.Queue()
    with q.loan(MIB, np.uint8) as array:
        array[:] = 1
        view = derive(array)
    view[0] = 2
    got = q.get()
    assert got.flags.writeable and (got == 1).all()


def test_a_view_that_takes_over_the_loans_name_forces_a_copy():
    q = brokerd.Queue()
    with q.loan(MIB, np.uint8) as array:
        array[:] = 1
        array = memoryview(array)
    array[0] = 2
    assert (q.get() == 1).all()


def test_further_names_for_a_loan_force_no_copy_and_are_not_kept():
    q = brokerd.Queue()
    with contextlib.ExitStack() as stack:
        array = alias = stack.enter_context(q.loan(MIB, np.uint8))
    assert in_arena(array) and place_in_arena(q.get()) == place_in_arena(array)
    del array, alias
    assert_drains()


def test_a_loan_whose_block_raises_sends_nothing():
    q = brokerd.Queue()
    with pytest.raises(KeyError), q.loan(MIB):
        raise KeyError
    assert q.empty()
    assert_drains()


@pytest.mark.parametrize("shape", [(), 0, (3, 0), [2, 2]])
def test_tiny_loans(shape):
    q = brokerd.Queue()
    with q.loan(shape, "i4") as array:
        array[...] = 5
    assert np.array_equal(q.get(), np.full(shape, 5))


@pytest.mark.arena("16MiB", "--spill-size", "0")
def test_what_cannot_fit_fails_at_once():
    q = brokerd.Queue()
    with pytest.raises(brokerd.ArenaFull):
        q.put(bytes(17 * MIB))
    with pytest.raises(brokerd.TooLarge), q.loan(1 << 40):
        pass
    for shape, dtype in [(-1, "f4"), (3, object)]:
        with pytest.raises(ValueError):
            q.loan(shape, dtype)


def test_optional_packages_are_not_imported(programs):
    source = """
        import decimal, sys, brokerd, brokerd.aio, brokerd.compat
        q = brokerd.Queue()
        q.put_many([b"", 1, decimal.Decimal(1), bytearray(1 << 20)])
        q.get_many(4, exact=True)
        print({"numpy", "torch", "pyarrow"} & set(sys.modules))
    """
    assert programs.run(source) == "set()"


def test_bytes_are_shared_with_the_shell():
    q = brokerd.Queue(name="lines")
    subprocess.run([COMMANDS / "brokerctl", "put", "lines"], input=b"in", check=True)
    q.put(q.get() + b" and out")
    assert subprocess.check_output([COMMANDS / "brokerctl", "get", "lines"]) == b"in and out"


@pytest.mark.timeout(600)
def test_the_example_exchanges_arrays_with_rust(programs):
    python = programs.start((ROOT / "examples/exchange_arrays.py").read_text())
    run_rust_example("exchange_arrays")
    expected = "sums of ones [3, 1000] array([1000., 1000., 1000.], dtype=float32)"
    assert programs.output_of(python) == expected
