"""Tasks, actors, queues and the loader with one real GPU. pytest must be given this path."""

import multiprocessing
import os
import threading

import brokerd
import brokerd.data
import numpy as np
import pytest
import torch
from brokerd import Workers, remote
from support import DEADLINE, is_running, wait_until


@pytest.fixture(autouse=True)
def private_daemon():
    assert torch.cuda.device_count() == 1
    yield
    brokerd.disconnect()


def get(refs):
    return brokerd.get(refs, timeout=DEADLINE)


def probe():
    return os.environ["CUDA_VISIBLE_DEVICES"], torch.ones(9, device="cuda").sum().item()


@remote(num_gpus=0.5)
class Model:
    def __init__(self):
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(64, 4).cuda()

    def run(self, batch):
        return self.layer(torch.as_tensor(batch).cuda())

    def pid(self):
        return os.getpid()


def test_the_gpu_is_found_and_shared_out():
    with Workers(4):
        refs = [remote(num_gpus=share)(probe).remote() for share in (1, 0.5, 0.5)]
        assert get(refs) == [("0", 9)] * 3
        with pytest.raises(ValueError, match="can never be met"):
            get(remote(num_gpus=2)(probe).remote())


def test_actors_keep_the_gpu_and_their_results_outlive_them():
    with Workers(4):
        models, batch = [Model.remote(), Model.remote()], np.ones((8, 64), np.float32)
        results = [it.run.remote(batch) for it in models]
        pids = get([it.pid.remote() for it in models])
        waiting = remote(num_gpus=1)(probe).remote()
        assert brokerd.wait([waiting], timeout=1)[0] == []
        for model in models:
            brokerd.kill(model)
        wait_until(lambda: not any(map(is_running, pids)))
        first, second = get(results)
        assert first.is_cuda and torch.equal(first, second)
        assert get(waiting) == ("0", 9)


def test_a_task_s_result_outlives_its_process():
    with Workers(2):
        make = remote(num_gpus=1)(lambda: (os.getpid(), torch.arange(5, device="cuda")))
        ref = make.remote()
        pid, _ = get(ref)
        wait_until(lambda: not is_running(pid))
        assert torch.equal(get(ref)[1], torch.arange(5, device="cuda"))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "vary",
    [
        lambda it: it,
        lambda it: it.t()[1:],
        lambda it: it.bfloat16(),
        lambda it: it.as_subclass(Tagged),
        torch.nn.Parameter,
    ],
)
def test_a_stored_tensor_keeps_its_value(vary):
    tensor = vary(torch.rand(30, 20, device="cuda"))
    ref, expected = brokerd.put(tensor), tensor.detach().clone()
    tensor.data.add_(1)
    get(ref).data.add_(1)
    assert type(get(ref)) is type(tensor) and torch.equal(get(ref), expected)


def test_tied_weights_stay_tied():
    weight = torch.rand(30, 20, device="cuda")
    first, second = get(brokerd.put([weight.detach(), weight.t()]))
    assert first.data_ptr() == second.data_ptr() and torch.equal(second, weight.t())


def test_sparse_tensors_and_storages_are_stored():
    dense = torch.eye(4, device="cuda")
    sparse, storage = get(brokerd.put((dense.to_sparse(), dense.untyped_storage())))
    assert torch.equal(sparse.to_dense(), dense)
    assert storage.device == dense.device and storage.tolist() == dense.untyped_storage().tolist()


def test_a_task_has_its_own_copy_of_an_argument_and_the_present_globals():
    layer, ones = torch.nn.Linear(4, 4).cuda(), torch.ones(9, device="cuda")
    total = remote(num_gpus=1)(lambda it: (it.add_(1).sum().item(), layer.weight.sum().item()))
    with Workers(2):
        for _ in range(2):
            assert get(total.remote(ones)) == (18, layer.weight.sum().item())
            layer.weight.data.add_(1)
    assert ones.sum() == 9


def add_one(queue):
    queue.get().add_(1)
    torch.cuda.synchronize()


def test_a_queue_shares_a_tensor_as_the_standard_one_does():
    queue, ones = brokerd.Queue(), torch.ones(9, device="cuda")
    child = multiprocessing.get_context("spawn").Process(target=add_one, args=(queue,))
    child.start()
    queue.put(ones)
    child.join(DEADLINE)
    assert ones.sum() == 18


def test_a_call_carries_tensors():
    layer, batch = torch.nn.Linear(4, 4).cuda(), torch.ones(4, device="cuda")
    server = brokerd.Server("layer", lambda it: layer(it))
    threading.Thread(target=server.run, daemon=True).start()
    assert torch.equal(brokerd.call("layer", batch, timeout=DEADLINE), layer(batch))
    server.stop()


@pytest.mark.parametrize("pin_memory", [False, True])
def test_the_loader_feeds_the_gpu_what_torch_s_does(pin_memory):
    def epoch(kind):
        torch.manual_seed(1)
        loader = kind(dataset, 16, shuffle=True, num_workers=4, pin_memory=pin_memory)
        for [batch] in loader:
            assert batch.is_pinned() == pin_memory
            yield batch.cuda(non_blocking=True)

    dataset = torch.utils.data.TensorDataset(torch.randn(512, 3, 64, 64))
    kinds = torch.utils.data.DataLoader, brokerd.data.DataLoader
    assert torch.equal(*(torch.cat(list(epoch(it))) for it in kinds))
