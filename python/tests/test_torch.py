import brokerd
import pytest
from support import assert_drains, finish, in_arena

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("daemon")

GRID = torch.arange(4 * 3 * 40 * 50).reshape(4, 3, 40, 50)
TENSORS = {
    "plain": GRID,
    "bfloat16": GRID.to(torch.bfloat16),
    "bool": GRID % 2 == 0,
    "empty": torch.zeros(0, 3),
    "0-d": torch.tensor(1.5),
    "offset": GRID[2:],
    "strided": GRID.to(torch.bfloat16)[:, 1:, ::2],
    "expanded": torch.arange(1000).expand(5, 1000),
    "channels last": GRID.contiguous(memory_format=torch.channels_last),
    "conjugate": (GRID * 1j).conj(),
    "leaf": torch.ones(5000, requires_grad=True),
    "parameter": torch.nn.Parameter(torch.ones(5000)),
}


@pytest.mark.parametrize("name", TENSORS)
def test_cpu_tensors_arrive_in_place(name):
    q, tensor = brokerd.Queue(), TENSORS[name]
    q.put({"nested": [tensor]})
    (got,) = q.get()["nested"]
    assert (type(got), got.dtype) == (type(tensor), tensor.dtype)
    assert torch.equal(got, tensor) and got.requires_grad == tensor.requires_grad
    assert got.is_contiguous() == (name != "channels last")
    assert in_arena(got.data_ptr()) == (tensor.nbytes > 4096)
    assert not tensor.is_shared()
    got.detach().zero_()
    del got
    assert_drains()


def test_a_shared_tensor_stays_shared(start):
    q = brokerd.Queue()
    worker = start(lambda: q.get().fill_(7))
    tensor = torch.zeros(10).share_memory_()
    q.put(tensor)
    finish(worker)
    assert tensor.tolist() == [7] * 10


def test_other_tensors_go_through_torchs_reducers():
    q, sparse = brokerd.Queue(), torch.eye(3).to_sparse()
    q.put((sparse, torch.empty(5, device="meta")))
    got, meta = q.get()
    assert torch.equal(got.to_dense(), torch.eye(3)) and meta.is_meta
    with pytest.raises(RuntimeError, match="non-leaf"):
        q.put(torch.ones(1, requires_grad=True) * 2)


def test_a_write_to_a_claimed_tensor_does_not_reach_the_retry():
    q = brokerd.Queue()
    q.put(torch.zeros(100_000))
    claim = q.claim()
    claim.item.fill_(1)
    claim.retry()
    assert not q.get().any()


def test_a_tensor_over_a_loan_counts_as_a_view():
    q = brokerd.Queue()
    with q.loan(100_000, "float32") as array:
        array = torch.from_numpy(array).fill_(1)
    array.fill_(2)
    assert (q.get() == 1).all()
