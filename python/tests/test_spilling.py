"""Programs that have more data than the daemon has memory."""

import threading

import brokerd
import numpy as np
import pytest
from support import DEADLINE, MIB, in_arena, wait_until

pytestmark = [pytest.mark.usefixtures("daemon", "one_thread"), pytest.mark.arena("32MiB")]


def block(number, size=MIB):
    return np.full(size, number % 251, np.uint8)


def arena():
    return brokerd.status()["arena"]


def test_all_jobs_can_be_put_before_any_result_is_collected(start):
    jobs, results = brokerd.Queue(), brokerd.Queue()
    start(lambda: [results.put(~jobs.get()) for _ in range(100)])
    for number in range(100):
        jobs.put(block(number))
    collected = [results.get(timeout=DEADLINE) for _ in range(100)]
    assert all((array == ~block(number)).all() for number, array in enumerate(collected))


def test_references_and_slices_of_their_values_can_be_kept():
    refs = [brokerd.put(block(number, 2 * MIB)) for number in range(40)]
    slices = [brokerd.get(ref, timeout=DEADLINE)[:64] for ref in refs]
    assert [int(part[-1]) for part in slices] == list(range(40))
    assert arena()["spilled_bytes"] > 32 * MIB
    del refs, slices
    wait_until(lambda: arena()["spilled_bytes"] == 0)


def test_slices_can_be_kept_of_values_whose_references_have_gone():
    slices = [brokerd.get(brokerd.put(block(number, 2 * MIB)))[:64] for number in range(40)]
    assert [int(part[-1]) for part in slices] == list(range(40))


class Keeper:
    def __init__(self):
        self.kept = []

    def keep(self, array):
        self.kept.append(array)
        return [int(it[-1]) for it in self.kept]

    def look(self, array):
        return in_arena(array)


# Without spilling, since the daemon asks for copies of all stored values once any has spilled.
@pytest.mark.arena("32MiB", "--spill-size", "0")
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("send", [np.asarray, brokerd.put], ids=["value", "reference"])
def test_actors_can_keep_more_arguments_than_fit(send, count):
    actors = [brokerd.remote(Keeper).remote() for _ in range(count)]
    for number in range(48):
        kept = brokerd.get(
            actors[number % count].keep.remote(send(block(number, 2 * MIB))), DEADLINE
        )
        assert kept == list(range(number % count, number + 1, count))


@pytest.mark.parametrize("send", [np.asarray, brokerd.put], ids=["value", "reference"])
def test_a_task_can_keep_more_arguments_than_fit(send):
    keeper = Keeper()
    keep = brokerd.remote(lambda array: keeper.keep(array))
    with brokerd.Workers(1):
        for number in range(48):
            kept = brokerd.get(keep.remote(send(block(number, 2 * MIB))), DEADLINE)
            assert kept == list(range(number + 1))


def test_a_stored_value_of_most_of_the_arena_is_still_an_argument_in_place():
    actor, large = brokerd.remote(Keeper).remote(), brokerd.put(block(0, 18 * MIB))
    actor.keep.remote(brokerd.put(block(1, MIB // 4)))
    assert brokerd.get([actor.look.remote(large) for _ in range(3)], DEADLINE) == [True] * 3


def test_reducers_run_behind_mappers_whose_results_do_not_fit():
    make, total = (
        brokerd.remote(block),
        brokerd.remote(lambda *arrays: sum(int(it[0]) for it in arrays)),
    )
    with brokerd.Workers(2):
        mapped = [make.remote(number, 2 * MIB) for number in range(48)]
        reduced = [total.remote(*mapped[start : start + 4]) for start in range(0, 48, 4)]
        assert sum(brokerd.get(reduced, timeout=DEADLINE)) == sum(range(48))
        assert [int(it[-1]) for it in brokerd.get(mapped, timeout=DEADLINE)] == list(range(48))


@pytest.mark.parametrize("held", [0, 22 * MIB])
def test_a_task_that_has_got_its_input_goes_first_while_memory_is_tight(held):
    gate, order = brokerd.Queue(), brokerd.Queue()
    wait, note = brokerd.remote(lambda: gate.get()), brokerd.remote(lambda it: order.put(it))
    with brokerd.Workers(1), brokerd.Queue().loan(held, "u1"):
        opened = wait.remote()
        refs = [note.remote("later") for _ in range(200)] + [note.remote(opened)]
        gate.put("reducer")
        brokerd.get(refs, timeout=DEADLINE)
    place = order.get_many(201, exact=True).index("reducer")
    # The worker may have been handed some tasks ahead.
    assert place < 100 if held else place == 200


@pytest.mark.parametrize("size", [18 * MIB, 70 * MIB])
def test_an_executor_takes_and_returns_most_of_the_arena_or_more(size):
    with brokerd.Executor(1) as executor:
        assert (executor.submit(np.invert, block(1, size)).result(DEADLINE) == 254).all()


def test_a_queue_carries_an_item_larger_than_the_arena():
    queue, inner = brokerd.Queue(), brokerd.Queue()
    inner.put("inside")
    array = np.arange(10 * MIB, dtype=np.uint32).reshape(2, -1)
    queue.put(array)
    queue.put_many([array.tobytes(), {"array": array, "queue": inner}])
    del inner
    assert (queue.get() == array).all()
    assert queue.get() == array.tobytes()
    with queue.claim() as item:
        assert (item["array"] == array).all()
        assert item["queue"].get_nowait() == "inside"
    wait_until(lambda: arena()["spilled_bytes"] == 0)
    for other in (brokerd.Queue(name="any language"), brokerd.Queue(max_bytes=MIB)):
        with pytest.raises(brokerd.TooLarge):
            other.put(array)


@pytest.mark.arena("4MiB", "--spill-size", "4MiB")
def test_a_put_that_waits_for_others_warns_its_program():
    queue = brokerd.Queue(name="full")
    with pytest.warns(RuntimeWarning, match='spill_size.*"full" with') as caught:

        def drain():
            wait_until(lambda: caught.list)
            for _ in range(40):
                queue.get(timeout=DEADLINE)

        consumer = threading.Thread(target=drain)
        consumer.start()
        for number in range(40):
            queue.put(block(number, MIB // 4))
    consumer.join()


def test_a_view_of_the_last_item_does_not_keep_out_a_larger_one():
    queue, sizes = brokerd.Queue(), [14 * MIB, 20 * MIB] * 3
    for size in sizes:
        queue.put(block(1, size))
    for size in sizes:
        item = queue.get(timeout=DEADLINE)
        assert item.size == size


@pytest.mark.arena("8MiB", "--spill-size", "0")
def test_what_nobody_can_make_room_for_fails_although_a_pool_is_open():
    with brokerd.Workers(1):
        kept = [brokerd.put(block(0, 5 * MIB))]
        with pytest.raises(brokerd.ArenaFull, match="idle or waits too"):
            kept.append(brokerd.put(block(1, 5 * MIB)))
        with pytest.raises(brokerd.ArenaFull, match="stored objects with 5"):
            brokerd.get(brokerd.remote(lambda: bytes(5 * MIB)).remote())


@pytest.mark.arena("4MiB", "--spill-size", "4MiB")
@pytest.mark.parametrize("kind", ["queue", "values"])
def test_with_no_room_left_a_put_waits_for_a_thread_that_is_late(kind):
    queue, refs = brokerd.Queue(), []

    def put(item):
        queue.put(item) if kind == "queue" else refs.append(brokerd.put(item))

    def free():
        wait_until(lambda: refs or kind == "queue")
        queue.get(timeout=DEADLINE) if kind == "queue" else refs.pop()

    with pytest.warns(RuntimeWarning, match="spill_size") as caught:

        def drain():
            # The warning comes later than a false `ArenaFull` would.
            wait_until(lambda: caught.list)
            for _ in range(40):
                free()

        consumer = threading.Thread(target=drain, daemon=kind == "queue")
        consumer.start()
        for number in range(40):
            put(block(number, MIB // 4))
    consumer.join()
    # A library's idle thread is no reason to wait.
    done = threading.Event()
    if brokerd._threads.CAN_SEE_FRAMES:
        threading.Thread(target=done.wait, daemon=True).start()
    with pytest.raises(brokerd.ArenaFull):
        for number in range(40):
            put(block(number, MIB // 4))
    done.set()
