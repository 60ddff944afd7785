import gc
import itertools
import threading
from functools import partial

import brokerd
import numpy as np
import pytest
from brokerd import Batches, Producers, Queue
from support import DEADLINE, assert_drains, die, finish, wait_until

pytestmark = pytest.mark.usefixtures("daemon")


def filled(examples):
    q = Queue()
    q.put_many(examples)
    return q


def lists(batches):
    return [batch.tolist() for batch in batches]


def fail_after(count):
    yield from range(count)
    raise KeyError("no such file")


def die_after(count):
    yield from range(count)
    die()


def test_arrays_tuples_and_dictionaries_are_stacked():
    examples = [{"x": (np.full((2, 3), n, "f4"), n), "name": f"n{n}"} for n in range(4)]
    (batch,) = Batches(filled(examples), 4, epoch_size=4)
    pixels, labels = batch["x"]
    assert (pixels.shape, pixels.dtype, pixels[:, 0, 0].tolist()) == ((4, 2, 3), "f4", [0, 1, 2, 3])
    assert (labels.tolist(), batch["name"]) == ([0, 1, 2, 3], ["n0", "n1", "n2", "n3"])


@pytest.mark.parametrize(("smaller", "sizes"), [(False, [4, 4]), (True, [4, 4, 2])])
def test_it_keeps_to_its_budget(smaller, sizes):
    q = filled(range(100))
    batches = Batches(q, 4, epochs=2, epoch_size=5, allow_smaller_final_batch=smaller)
    assert (len(batches), batches.batch_size, batches.num_examples) == (len(sizes), 4, 5)
    assert [len(batch) for batch in batches] == sizes
    assert batches.closed and list(q.get_many(100)) == list(range(sum(sizes), 100))


def test_without_a_size_it_follows_marks_and_shutdown():
    q = Queue()
    for epoch in range(4):
        q.put_many(range(10 * epoch, 10 * epoch + 3))
        q.end_epoch()
    q.shutdown()
    first = Batches(q, 2)
    with pytest.raises(TypeError, match="unknown"):
        len(first)
    assert first.num_examples is None and lists(first) == [[0, 1]]
    assert lists(Batches(q, 4, epochs=2, allow_smaller_final_batch=True)) == [
        [2, 10, 11, 12],
        [20, 21, 22],
    ]
    assert lists(Batches(q, 3, epochs=None)) == [[30, 31, 32]]


def epochs_of(*sizes):
    q, numbers = Queue(), itertools.count()
    for size in sizes:
        q.put_many(itertools.islice(numbers, size))
        q.end_epoch()
    return q


def test_a_short_rest_stays_queued_and_runs_on_into_the_next_epoch():
    q = epochs_of(5, 5, 5)
    assert lists(Batches(q, 4)) == [[0, 1, 2, 3]] and q.qsize() == 11
    assert lists(Batches(q, 4)) == [[4, 5, 6, 7]] and q.qsize() == 7
    assert list(q.epoch()) == [8, 9]
    assert lists(Batches(q, 4)) == [[10, 11, 12, 13]] and q.get() == 14


@pytest.mark.parametrize("options", [{"epochs": None}, {"epochs": 5}, {"epoch_size": 100}])
@pytest.mark.parametrize("sizes", [[], [3], [7], [5, 1], [5, 5, 1]], ids=str)
def test_a_short_rest_stays_queued_at_a_shutdown(sizes, options):
    q, total = epochs_of(*sizes), sum(sizes) + 2
    q.put_many(range(total - 2, total))
    q.shutdown()
    whole = total - total % 4
    assert lists(Batches(q, 4, **options)) == np.arange(whole).reshape(-1, 4).tolist()
    assert list(q) == [*range(whole, total)]


def test_a_rest_is_not_taken_before_more_has_come():
    q = epochs_of(6)
    batches = Batches(q, 4, epochs=None)
    next(batches)
    threading.Timer(0.05, q.shutdown).start()
    assert list(batches) == [] and list(q) == [4, 5]


def test_a_rest_that_had_to_be_taken_starts_the_next_batches():
    q = epochs_of(1, 1, 6)
    assert lists(Batches(q, 4, epochs=2)) == []
    assert lists(Batches(q, 4)) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_ragged_dimensions_are_padded_or_named():
    examples = [{"tokens": [], "m": np.ones((1, 2))}, {"tokens": [7, 8], "m": np.ones((2, 1))}]
    (batch,) = Batches(filled(examples), 2, epoch_size=2, pad=True)
    assert batch["tokens"].tolist() == [[0, 0], [7, 8]] and batch["tokens"].dtype == int
    assert batch["m"].tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    with pytest.raises(ValueError, match=r"'tokens'.*\(0,\) and \(2,\)"):
        next(Batches(filled(examples), 2))
    with pytest.raises(ValueError, match=r"\(2,\) and \(1, 1\)"):
        next(Batches(filled([np.ones(2), np.ones(3), np.ones((1, 1))]), 3, pad=True))
    with pytest.raises(ValueError, match=r"'pair'.*differ in shape"):
        next(Batches(filled([{"pair": [np.ones(2), 1]}]), 1))
    with pytest.raises(ValueError, match=r"keys \{'a'\} and \{'b'\}"):
        next(Batches(filled([{"a": 1}, {"b": 1}]), 2))


@pytest.mark.arena("4MiB")
def test_a_batch_may_be_larger_than_the_arena():
    q = Queue()
    with Producers(q, [lambda: (np.full(50_000, n) for n in range(40))]):
        assert [batch[:, -1].sum() for batch in Batches(q, 20)] == [190, 590]


def test_tensors_stay_tensors():
    torch = pytest.importorskip("torch")
    (batch,) = Batches(filled([torch.ones(1), torch.ones(2)]), 2, epoch_size=2, pad=True)
    assert torch.equal(batch, torch.tensor([[1.0, 0], [1, 1]]))


def test_closing_and_collection_let_go_of_the_queue():
    examples = [np.ones(100_000)] * 4
    with Batches(filled(examples), 2) as batches:
        kept = next(batches)
    assert batches.closed and list(batches) == []
    assert_drains()
    next(Batches(filled(examples), 2))
    gc.collect()
    assert_drains()
    assert kept.all()


@pytest.mark.parametrize("how", [None, "fork", "spawn"])
def test_the_last_producer_ends_the_queue(how):
    q = Queue(maxsize=2)
    sources = [partial(range, 0), partial(range, 5), partial(range, 5, 12)]
    with Producers(q, sources, epochs=2, context=how) as producers:
        epochs = [lists(Batches(q, 12)) for _ in range(3)]
        producers.join(DEADLINE)
    assert [[sorted(batch) for batch in epoch] for epoch in epochs] == [[[*range(12)]]] * 2 + [[]]


def test_the_declared_size_reaches_consumers_everywhere(start):
    def consume():
        batches = Batches(Queue(name="examples"), 2, epochs=2)
        assert len(list(itertools.islice(batches, 100))) == 6 and batches.num_examples == 6

    q = Queue(4, name="examples")
    with Producers(q, [itertools.count], num_examples=6):
        assert len(Batches(q, 2, epochs=3)) == 9
        finish(start(consume))


@pytest.mark.parametrize(
    ("source", "processes", "kind", "text"),
    [
        (fail_after, False, KeyError, "no such file"),
        (fail_after, True, KeyError, "no such file"),
        (die_after, True, brokerd.WorkerLost, "signal 9"),
    ],
)
def test_a_failure_is_never_the_end_of_the_data(source, processes, kind, text):
    q = Queue()
    with Producers(q, [partial(source, 5)], processes=processes) as producers:
        batches = Batches(q, 4, allow_smaller_final_batch=True)
        assert next(batches).tolist() == [0, 1, 2, 3]
        for _ in range(2):
            with pytest.raises(brokerd.ProducerLost, match=text):
                next(batches)
        with pytest.raises(kind, match=text):
            producers.join(DEADLINE)


def test_a_short_rest_does_not_hide_a_producer_that_was_lost_before_the_others():
    q = Queue()
    lost, _alive = q.producer(), q.producer()
    q.put_many(range(3))
    lost.fail("no such file")
    with pytest.raises(brokerd.ProducerLost):
        next(Batches(q, 4))


def test_a_loss_that_leaves_the_block_has_the_sources_exception_as_its_cause():
    q = Queue()
    with pytest.raises(brokerd.ProducerLost) as caught, Producers(q, [partial(fail_after, 1)]):
        list(Batches(q))
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize("processes", [False, True])
def test_a_request_stops_blocked_producers(processes):
    q = Queue(maxsize=3)
    producers = Producers(q, [itertools.count] * 2, processes=processes)
    wait_until(q.full)
    with pytest.raises(TimeoutError):
        producers.join(0)
    producers.request_stop()
    producers.join(DEADLINE)
    assert len(list(q)) == 3


def test_leaving_the_block_kills_a_stuck_process():
    def stuck():
        yield 1
        threading.Event().wait()

    q = Queue()
    with Producers(q, [stuck], processes=True):
        assert q.get(timeout=DEADLINE) == 1
    with pytest.raises(brokerd.ProducerLost):
        q.get(timeout=DEADLINE)


def test_forked_sources_draw_different_numbers():
    q = Queue()
    np.random.seed(0)
    with Producers(q, [lambda: [np.random.random()]] * 2, processes=True):
        assert len(set(q)) == 2


def test_bad_arguments_are_refused():
    q = Queue()
    with pytest.raises(TypeError, match="callable"):
        Producers(q, [[1, 2]])
    with pytest.raises(ValueError, match="no sources"):
        Producers(q, [])
    for arguments in [{"batch_size": 0}, {"epochs": -1}, {"epoch_size": -1}]:
        with pytest.raises(ValueError, match=next(iter(arguments))):
            Batches(q, **arguments)
