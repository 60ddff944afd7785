"""Every CPU tensor travels by value, however it is sent, and only as large as it needs to be."""

import multiprocessing
import threading
import warnings

import brokerd
import pytest
from support import DEADLINE, MIB, Daemon, assert_drains, die, finish, in_arena, live_bytes

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("daemon")


class Image(torch.Tensor):
    pass


def image(tensor):
    tensor = tensor.as_subclass(Image)
    tensor.label = "cat"
    return tensor


def loader(**options):
    data = torch.arange(8 * 2000.0).reshape(8, -1)
    return torch.utils.data.DataLoader(data, batch_size=4, num_workers=1, **options)


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    grid, file = torch.arange(64 * 64.0).reshape(64, 64) % 7, tmp_path_factory.mktemp("t") / "t.pt"
    torch.save(grid, file)
    noted = grid.clone()
    noted.label = "dog"
    scales, zeros = torch.arange(1, 65) / 8, torch.zeros(64, dtype=torch.long)
    with warnings.catch_warnings(action="ignore"):
        return {
            "batch": next(iter(loader())),
            "mapped file": torch.load(file, mmap=True),
            "subclass": image(grid.clone()),
            "attributes": noted,
            "coo": grid.to_sparse(),
            "coo parameter": torch.nn.Parameter(grid.to_sparse()),
            "csr": grid.to_sparse_csr(),
            "bsc": grid.to_sparse_bsc((2, 2)),
            "quantized": torch.quantize_per_tensor(grid, 0.5, 1, torch.qint8)[3:, ::2],
            "per channel": torch.quantize_per_channel(grid, scales, zeros, 0, torch.quint8),
            "four bits": torch.quantize_per_tensor(grid, 1.0, 0, torch.quint4x2),
            "nested": torch.nested.nested_tensor([grid, grid[1:]]),
            "jagged": torch.nested.nested_tensor([grid, grid[1:]], layout=torch.jagged),
            "mkldnn": grid.to_mkldnn(),
            "negated": (grid * 1j).conj().imag,
            "float8": grid.to(torch.float8_e4m3fn),
            "storage": grid[:2].clone().untyped_storage(),
        }


def summary(tensor):
    if isinstance(tensor, torch.UntypedStorage):
        return tensor.tolist()
    if tensor.is_nested:
        values = [part.tolist() for part in tensor.unbind()]
    else:
        values = (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).tolist()
    label = getattr(tensor, "label", None)
    return type(tensor).__name__, tensor.dtype, tensor.layout, tensor.requires_grad, label, values


def assert_same(got, sent):
    assert got.keys() == sent.keys()
    for name in sent:
        assert summary(got[name]) == summary(sent[name]), name


def through_a_queue(item):
    q = brokerd.Queue()
    q.put(item)
    return q.get()


def test_they_outlive_their_sender_and_can_be_read_twice(kinds, start):
    q, topic = brokerd.Queue(), brokerd.Topic("tensors")
    subscriptions = [topic.subscribe(), topic.subscribe()]

    def send():
        q.put_many([kinds, brokerd.put(kinds)])
        topic.publish(kinds)
        die()

    start(send).join(DEADLINE)
    assert_same(q.peek()[0].item, kinds)
    assert_same(q.get(False), kinds)
    stored = q.get(False)
    for got in [*brokerd.get([stored, stored]), *(each.get(False) for each in subscriptions)]:
        assert_same(got, kinds)


def test_none_of_them_keeps_its_payload_once_it_is_dropped(kinds):
    assert_same(through_a_queue(kinds), kinds)
    assert_drains()


def test_they_are_arguments_and_results(kinds):
    sent = {**kinds, "shared": torch.ones(4).share_memory_()}
    sent["history"] = torch.ones(4, requires_grad=True) * 2
    # A worker cannot import this module, nor so its subclass.
    local = type("Image", (torch.Tensor,), {"__module__": "__main__"})
    sent["subclass"] = torch.ones(4).as_subclass(local)
    with brokerd.Workers(1):
        got = brokerd.get(brokerd.remote(lambda item: item).remote(sent), DEADLINE)
    assert_same(got, sent)
    assert not got["shared"].is_shared()


def test_they_are_requests_and_responses(kinds):
    sent = {**kinds, "shared": torch.ones(4).share_memory_()}
    server = brokerd.Server("echo", lambda item: item)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        got = brokerd.call("echo", sent)
    finally:
        server.stop()
        thread.join()
    assert_same(got, sent)
    assert not got["shared"].is_shared()


def test_an_executor_copies_them_and_shares_what_the_standard_one_does(kinds):
    shared = torch.zeros(4).share_memory_()
    with brokerd.Executor(1, multiprocessing.get_context("fork")) as executor:
        got = executor.submit(dict, kinds).result(DEADLINE)
        executor.submit(lambda tensor: tensor.add_(1).sum().item(), shared).result(DEADLINE)
    assert_same(got, kinds)
    assert shared.tolist() == [1] * 4


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_a_batch_from_a_live_loader_is_copied_and_a_shared_tensor_is_not(strategy, start):
    def check():
        torch.multiprocessing.set_sharing_strategy(strategy)
        batches = iter(loader(persistent_workers=True))
        sent = next(batches), image(torch.ones(4).share_memory_())
        assert sent[0].is_shared()
        for tensor in through_a_queue(sent):
            tensor.fill_(-1)
        assert [tensor.min() for tensor in sent] == [0, -1]

    process = multiprocessing.get_context("fork").Process(target=check)
    process.start()
    finish(process)


def test_a_shared_tensor_is_copied_to_subscribers():
    topic, shared = brokerd.Topic("weights"), torch.zeros(4).share_memory_()
    subscriptions = [topic.subscribe(), topic.subscribe()]
    topic.publish(shared)
    shared += 1
    assert [each.get().tolist() for each in subscriptions] == [[0] * 4] * 2


def test_a_tensor_from_a_live_child_of_any_name_is_copied(start):
    ours, childs = multiprocessing.Pipe()
    child = start(lambda: childs.send(torch.ones(4)) or childs.recv())
    returned, q = ours.recv(), brokerd.Queue()
    q.put(returned)
    q.get().zero_()
    assert returned.is_shared() and returned.tolist() == [1] * 4
    ours.send(None)
    finish(child)


def test_a_shared_tensor_is_copied_to_a_durable_queue(default_socket, tmp_path):
    shared = torch.zeros(4).share_memory_()
    daemon = Daemon(default_socket.with_name("durable.sock"), "16MiB", "--state-dir", tmp_path)
    try:
        brokerd.connect(daemon.socket)
        q = brokerd.Queue(name="weights", durable=True)
        q.put(shared)
        shared += 1
        assert q.get().tolist() == [0] * 4
    finally:
        daemon.kill()


def test_a_shared_tensor_stays_shared_on_a_retry_and_after_its_senders_exit(start):
    q, shared = brokerd.Queue(), torch.zeros(4).share_memory_()
    finish(start(q.put, shared[2:]))
    q.claim().item.add_(1)
    q.get().add_(1)
    assert shared.tolist() == [0, 0, 2, 2]

    finish(start(lambda: q.put(torch.zeros(4).share_memory_())))
    with pytest.raises(brokerd.NotFound, match="clone"):
        q.get()


def test_a_shared_tensor_stays_shared_after_its_makers_exit(start):
    q, received = brokerd.Queue(), brokerd.Queue()
    maker = start(lambda: (q.put(torch.zeros(4).share_memory_()), received.get()))
    shared = q.get()
    received.put(None)
    finish(maker)
    through_a_queue(shared).add_(1)
    assert shared.tolist() == [1] * 4


def test_a_stored_tensor_is_read_in_place_and_a_write_stays_private():
    stored = brokerd.put(torch.zeros(MIB))
    got = brokerd.get(stored)
    assert in_arena(got.data_ptr())
    assert got.add_(1).all() and not brokerd.get(stored).any()


SERIES = torch.arange(1_000_000, dtype=torch.float32)
MATRIX = SERIES.view(1000, 1000)
VIEWS = {
    # With the number of elements that need to travel.
    "flattened": (lambda: [SERIES[:20_000], SERIES[:10_000].view(100, 100)], 20_000),
    "overlapping": (lambda: [SERIES[500:1500], SERIES[1000:2000].view(torch.int16)], 1500),
    "far apart": (lambda: [SERIES[:10], SERIES[-10:], SERIES[-5:]], 20),
    "slice": (lambda: [SERIES[500_000:500_010]], 10),
    "slice of a subclass": (lambda: [image(SERIES[:10]), SERIES[5:10]], 10),
    "columns": (lambda: [MATRIX[:, 0], MATRIX[:, -1], MATRIX[5:, :2]], 3000),
    "windows": (lambda: [SERIES[:2000].unfold(0, 1024, 1)], 2000),
    "windows of a column": (lambda: [MATRIX[:, 3].unfold(0, 100, 1)], 1000),
    "broadcast": (lambda: [SERIES[:100].expand(1000, 100)], 100),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_share_one_storage_that_has_only_what_they_need(name):
    make, needed = VIEWS[name]
    q, sent = brokerd.Queue(), make()
    q.put(sent)
    assert live_bytes() <= needed * 4 + 2048
    got = q.get()
    assert all(map(torch.equal, got, sent))
    assert len({tensor.untyped_storage().data_ptr() for tensor in got}) == 1
    assert got[0].untyped_storage().nbytes() == needed * 4


def test_a_write_shows_in_the_other_views():
    flat = torch.zeros(20_000)
    weight = torch.nn.Parameter(flat[10_000:].view(100, 100))
    for got in [through_a_queue((flat, weight)), brokerd.get(brokerd.put((flat, weight)))]:
        got[0][10_000] = 1
        assert got[1][0, 0] == got[1].sum() == 1 and not flat.any()


def test_a_tensor_whose_storage_was_freed_is_refused():
    tensor = torch.ones(100_000)
    tensor.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="no memory"):
        brokerd.put(tensor)
