"""A task sees the program as it was at `.remote`: its globals, path, directory and environment."""

import dataclasses
import functools
import importlib
import os
import shutil
import signal
import sys
import types
import warnings
from pathlib import Path

import brokerd
import numpy as np
import pytest
from brokerd import get, remote
from support import MIB, assert_drains

pytestmark = pytest.mark.usefixtures("pool")


@pytest.fixture
def pool(daemon):
    with brokerd.Workers(1) as pool:
        yield pool


def notebook(source):
    """The globals of cells, whose functions and classes no worker can import."""
    scope = {"__name__": "__main__", "brokerd": brokerd, "remote": remote, "np": np}
    scope |= {"dataclasses": dataclasses, "functools": functools, "types": types}
    exec(source, scope)
    return scope


# What is defined, what the function returns, and what changes that from 1 to 2.
CHANGES = [
    ("X = 1", "X", "X = 2"),
    ("X = 1", "[X for _ in 'a'][0]", "X += 1"),
    ("", "abs(1)", "abs = lambda _: 2"),
    ("def g(): return 1", "g()", "def g(): return 2"),
    ("X = 1\ndef h(): return X\ndef g(): return h()", "g()", "X = 2"),
    ("X = 1\n@remote\ndef g(): return X", "g()", "X = 2"),
    ("X = 1\n@remote\ndef g(): return X", "brokerd.get(g.remote())", "X = 2"),
    ("X = 1\ng = functools.partial(lambda _: X, 0)", "g()", "X = 2"),
    ("X = 1\nG = [0] * 9999 + [lambda: X]", "G[-1]()", "X = 2"),
    ("def g(x=1): return x", "g()", "g.__defaults__ = (2,)"),
    ("g = (lambda x: lambda: x)(1)", "g()", "g.__closure__[0].cell_contents = 2"),
    ("X = 1\nclass A:\n @property\n def x(self): return X\nclass B(A): pass", "B().x", "X = 2"),
    ("class A: x = 1", "A.x", "A.x = 2"),
    ("D = {'a': {'b': [1]}}", "D['a']['b'][0]", "D['a']['b'][0] = 2"),
    ("S = {0}", "len(S)", "S.add(1)"),
    ("L = [1] * 9999", "L[-1]", "L.append(2)"),
    ("c = types.SimpleNamespace(x=1)", "c.x", "c.x = 2"),
    ("@dataclasses.dataclass\nclass C: x: int\nc = C(1)", "c.x", "c.x = 2"),
    ("class C: __slots__ = ['x']\nc = C(); c.x = 1", "c.x", "c.x = 2"),
    ("W = np.ones(9)", "W[4]", "W[4] = 2"),
    ("W = np.ones(1 << 20)", "W[12345]", "W *= 2"),
    ("W = np.ones(100_000)", "W[777]", "W[777] = 2"),
    ("L, D = [0] * 1000, {'a': {'b': 1}}", "D['a']['b'] + L[3]", "L[3] = 1"),
    ("D = dict.fromkeys(range(300), 1)", "D[5]", "D[5] = 2"),
    ("import polars\nF = polars.DataFrame({'a': [1]})", "F[0, 'a']", "F[0, 'a'] = 2"),
    (
        "import random\nR = random.Random(0)",
        "1 + (R.getstate() != random.Random(0).getstate())",
        "R.random()",
    ),
    ("X = 1\n@functools.lru_cache(0)\ndef g(n): return g(n - 1) if n else X", "g(2)", "X = 2"),
    ("X = 1\nclass A:\n @functools.cached_property\n def x(self): return X", "A().x", "X = 2"),
    ("W = np.ones(1 << 20)", "W[12345]", "W[12345] = 2"),
    ("W = np.ones((1000, 1000))[::2, ::3]", "W[77, 55]", "W[77, 55] = 2"),
    ("B = np.ones(9); W = B[:]; W.flags.writeable = False", "W[4]", "B[4] = 2"),
    ("W = np.ones(9); W.flags.writeable = False", "W[4]", "W.flags.writeable = True; W[4] = 2"),
    ("W = np.ones(9, 'datetime64[s]')", "W[4].astype(int)", "W[4] += 1"),
    ("W = np.array([{'a': 1}])", "W[0]['a']", "W[0]['a'] = 2"),
    ("W = np.ma.array([1, 1], mask=[0, 1])", "W.count()", "W.mask[1] = False"),
    ("W = np.ones(9); B = W[:]; W.flags.writeable = False", "W[4]", "B[4] = 2"),
    ("W = np.ones(4)", "W.ndim", "W.shape = (2, 2)"),
    ("R = np.ones(1, 'i4,i4')[0]", "R[0]", "R[0] = 2"),
    ("D = {0: 1}; g = D.get", "g(0)", "D[0] = 2"),
    ("D = {0: 1}; P = types.MappingProxyType(D)", "P[0]", "D[0] = 2"),
    ("from collections import *\nD = OrderedDict({1: 0, 2: 0})", "[*D][0]", "D.move_to_end(1)"),
    (
        "class C:\n def __getstate__(self): return {'xp': np, 'x': [*self.x]}\nc = C(); c.x = [1]",
        "c.x[0]",
        "c.x[0] = 2",
    ),
    (
        "class C:\n def __init__(self, x): self.x = x\n def __hash__(self): return 0\n"
        " def __reduce__(self): return C, (self.x,)\nc = C(1)",
        "c.x",
        "c.x = 2",
    ),
    ("L = [1] * 100_000", "L[54321]", "L[54321] = 2"),
    ("L = [{'a': [1]} for _ in range(20_000)]", "L[-7]['a'][0]", "L[-7]['a'][0] = 2"),
    ("L = [np.ones(1) for _ in range(2000)]", "L[-7][0]", "L[-7][0] = 2"),
    ("import array\nA = array.array('i', [1])", "A[0]", "A[0] = 2"),
    ("import io\nB = io.BytesIO(b'a')", "len(B.getvalue())", "B.write(b'ab')"),
    ("import collections\nD = collections.defaultdict(list, a=[1])", "D['a'][0]", "D['a'][0] = 2"),
    ("import polars\nF = polars.DataFrame({'a': [1] * 300_000})", "F[9, 'a']", "F[9, 'a'] = 2"),
]


def test_a_change_reaches_the_next_call_and_not_the_last():
    for setup, result, change in CHANGES:
        scope, gate = notebook(f"{setup}\n@remote\ndef f(_=0): return {result}"), brokerd.Promise()
        f = scope["f"]
        assert get([f.remote(), f.remote()]) == [1, 1], setup
        earlier = f.remote(gate.ref)
        exec(change, scope)
        assert get(f.remote()) == f() == 2, (setup, change)
        gate.fulfil(0)
        assert get(earlier) == 1, (setup, change)


def test_much_data_in_a_global_is_warned_of_unless_it_cannot_change():
    source = "W = {}\n@remote\ndef f(): return W[0]"
    with pytest.warns(RuntimeWarning, match="brokerd.put"):
        assert get(notebook(source.format("np.ones(3 << 20)"))["f"].remote()) == 1
    with warnings.catch_warnings(action="error"):
        stored = "brokerd.get(brokerd.put(np.ones(3 << 20)))"
        assert get(notebook(source.format(stored))["f"].remote()) == 1


def test_a_global_that_cannot_be_pickled_is_named():
    scope = notebook("import threading\nA, B = 1, [threading.Lock()]\ndef f(): return A, B")
    with pytest.raises(TypeError, match="f takes the global B along"):
        remote(scope["f"]).remote()


def test_a_tensor_s_form_counts_and_a_generator_at_rest_does_not():
    pytest.importorskip("torch")
    scope = notebook(
        "import torch\nclass C: pass\n"
        "W, SAME, CALLS = torch.eye(2, 3), (torch.Generator(), C()), 0\n"
        "@remote\ndef f():\n global CALLS; CALLS += 1; SAME\n"
        " return CALLS, len(W), W.requires_grad"
    )
    f, tensor = scope["f"], scope["W"]
    assert [get(f.remote())[0] for _ in range(3)] == [1, 2, 3]
    tensor.t_()
    assert get(f.remote()) == (1, 3, False)
    tensor.requires_grad_()
    assert get(f.remote()) == (1, 3, True)


def test_a_rebound_global_of_an_imported_module_reaches_the_next_call(tmp_path, monkeypatch):
    (tmp_path / "settings.py").write_text(
        "import brokerd, os\nRATE, PID = 1, None\n"
        "def rate(): return RATE\n"
        "@brokerd.remote\ndef read(): return rate()\n"
        "@brokerd.remote\ndef pid():\n global PID; PID = PID or os.getpid(); return PID"
    )
    monkeypatch.syspath_prepend(tmp_path)
    settings = __import__("settings")
    nested = remote(lambda: settings.read.remote())
    readers = [settings.read, remote(settings.rate), remote(lambda: settings.RATE), nested]
    for reader in readers:
        for settings.RATE in [2, 3, 1]:
            assert get(reader.remote()) == settings.RATE
    assert settings.pid() != get(settings.pid.remote())


EDITED = """
import brokerd
STATE = None
def helper(): return {0}
def prepare(): global STATE; STATE = {0}
def state(): return STATE
@brokerd.remote
def own(): return {0}
@brokerd.remote
def helped(): return helper()
"""


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Writes the module `edited` with a number, and imports or reloads it."""

    def edit(number):
        (tmp_path / "edited.py").write_text(EDITED.format(number))
        module = sys.modules.get("edited")
        return importlib.reload(module) if module else importlib.import_module("edited")

    # Python takes a cached file for current if the source has the same size and second.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.syspath_prepend(tmp_path)
    yield edit
    del sys.modules["edited"]


def test_tasks_run_the_code_of_a_reloaded_module(edit):
    edited = edit(0)
    earlier = [
        edited.helped,
        remote(lambda: edited.helper()),
        remote(lambda: __import__("edited").helper()),
        remote(lambda: edited.own.remote()),
    ]
    for number in range(3):
        assert get([it.remote() for it in [*earlier, edited.own]]) == [number] * 5
        edit(number + 1)


def test_a_worker_reloads_a_module_once(edit):
    edited = edit(1)
    assert get(edited.own.remote()) == 1
    edit(2)
    get(remote(edited.prepare).remote())
    assert get(remote(lambda: __import__("edited").state()).remote()) == 2


def test_an_initializer_sets_up_a_reloaded_module_again(edit):
    edited = edit(1)
    with brokerd.Workers(1, edited.prepare):
        assert get(remote(edited.state).remote()) == 1
        edit(2)
        assert get(remote(edited.state).remote()) == 2


def test_a_reload_that_fails_in_a_worker_fails_its_tasks_until_it_is_mended(edit):
    edited = edit(1)
    assert get(edited.own.remote()) == 1
    edit(2)
    Path(edited.__file__).write_text("raise ValueError('half edited')")
    for _ in range(2):
        with pytest.raises(ValueError, match="half edited"):
            get(edited.own.remote())
    assert get(edit(3).own.remote()) == 3


def test_a_step_of_training_reaches_the_next_call():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(20)))
    total = remote(lambda: sum(it.sum().item() for it in model.parameters()))
    for _ in range(3):
        assert get(total.remote()) == total()
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.zero_grad()
    assert get(total.remote()) == total()
    model[-1].weight.data.add_(1)
    assert get(total.remote()) == total()
    model[-1].weight.data = torch.zeros(2, 2)
    assert get(total.remote()) == total()
    model.bfloat16()
    assert get(total.remote()) == total()
    model[-1].weight.data.add_(1)
    assert get(total.remote()) == total()


def test_a_task_that_has_waited_has_its_own_environment_again(monkeypatch):
    gate = brokerd.Promise()
    read = remote(lambda gates: (get(gates), os.environ["COLOUR"])[1])
    monkeypatch.setenv("COLOUR", "red")
    waiting = read.remote([gate.ref])
    monkeypatch.setenv("COLOUR", "blue")
    assert get(read.remote([])) == "blue"
    gate.fulfil(0)
    assert get(waiting) == "red"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_spawned_child_submits_the_main_scripts_functions(method, programs):
    source = f"""
        import multiprocessing, brokerd

        class Box:
            item = 7

        @brokerd.remote
        def same(box):
            return box

        def child():
            box = brokerd.get(same.remote(Box()))
            print(type(box) is Box, box.item)

        if __name__ == "__main__":
            multiprocessing.get_context("{method}").Process(target=child).start()
    """
    assert programs.run(source) == "True 7"


def test_an_unchanged_function_is_sent_once_and_keeps_what_its_tasks_cached(monkeypatch):
    scope = notebook(
        "import logging\nlog, CALLS, BIG = logging.getLogger('x'), 0, [(0, 1)] * 9999\n"
        "@dataclasses.dataclass\nclass Point: x: int\n"
        "@remote\ndef f():\n global CALLS; CALLS += 1; log, BIG; return Point(CALLS)"
    )
    f, stores, store = scope["f"], [], brokerd._native.store
    monkeypatch.setattr(brokerd._native, "store", lambda *it: stores.append(1) or store(*it))
    for count in range(1, 20):
        scope["unrelated"] = count
        scope["log"].debug("%d", count)
        assert get(f.remote()).x == count
    monkeypatch.setenv("SOMETHING", "new")
    assert get(f.remote()).x == 20 and len(stores) == 2


def test_functions_that_submit_each_other_are_not_sent_again_and_again():
    scope = notebook(
        "@remote\ndef even(n): return odd.remote(n - 1) if n else id(even)\n"
        "@remote\ndef odd(n): return even.remote(n - 1)"
    )
    assert len(set(get([scope["even"].remote(n) for n in (0, 2, 40)]))) == 1


def test_a_task_s_own_change_reaches_the_tasks_that_it_submits():
    scope = notebook(
        "X = 0\n@remote\ndef read(): return X\n"
        "@remote\ndef write(x):\n global X; X = x; return read.remote()"
    )
    assert [get(scope["write"].remote(x)) for x in range(3)] == [0, 1, 2]


def test_an_object_that_comes_back_brings_no_old_globals_with_its_class():
    scope = notebook(
        "X = 1\nclass A(Exception):\n def x(self): return X\n"
        "make, ask = remote(lambda: A()), remote(lambda a: (A, a.x())[1])\n"
        "@remote\ndef fail(): raise A"
    )
    old = scope["make"].remote()
    with pytest.raises(scope["A"]):
        get(scope["fail"].remote())
    here = get(old)
    scope["X"] = 2
    assert here.x() == get(scope["ask"].remote(old)) == 2


@pytest.mark.arena("32MiB")
def test_old_versions_leave_the_arena():
    scope = notebook("def g(): return int(W[0])\n@remote\ndef f(): return g()")
    for step in range(20):
        scope["W"] = np.full(4 * MIB, step, np.uint8)
        assert get(scope["f"].remote()) == step
    assert_drains()


def test_the_path_the_directory_and_the_environment_follow_the_program(tmp_path, monkeypatch):
    look = remote(lambda: (os.getcwd(), os.environ.get("COLOUR"), os.popen("echo $COLOUR").read()))
    assert get(look.remote()) == (os.getcwd(), None, "\n")
    gate = brokerd.Promise()
    monkeypatch.chdir(tmp_path)
    assert get(look.remote())[0] == str(tmp_path)
    monkeypatch.setenv("COLOUR", "red")
    earlier = remote(lambda _: os.environ["COLOUR"]).remote(gate.ref)
    assert get(look.remote())[1:] == ("red", "red\n")
    monkeypatch.delenv("COLOUR")
    assert get(look.remote())[1:] == (None, "\n")
    gate.fulfil(0)
    assert get(earlier) == "red"

    (tmp_path / "late_module.py").write_text("def seven(): return 7")
    seven = remote(lambda: __import__("late_module").seven())
    with pytest.raises(ModuleNotFoundError):
        get(seven.remote())
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    assert get(seven.remote()) == get(remote(__import__("late_module").seven).remote()) == 7


def test_the_environment_that_a_pool_started_with_stays_out_of_the_arena(monkeypatch):
    monkeypatch.setenv("SECRET", "x" * 50_000)
    read = remote(lambda: os.environ.get("SECRET", "")[:3])
    with brokerd.Workers(1) as pool:
        assert get(read.remote()) == "xxx"
        assert max(it["bytes"] for it in brokerd.scheduler_info()["objects"]) < 50_000
        with monkeypatch.context() as changes:
            changes.delenv("SECRET")
            os.kill(pool.pids[0], signal.SIGKILL)
            assert get(read.remote()) == ""
        assert get(read.remote()) == "xxx"


def test_a_directory_that_is_removed_or_made_again(tmp_path, monkeypatch):
    listing, directory = remote(os.listdir), tmp_path / "work"
    for name in ["first", "second"]:
        directory.mkdir()
        monkeypatch.chdir(directory)
        Path(name).touch()
        assert get(listing.remote()) == [name]
        shutil.rmtree(directory)
    with pytest.raises(FileNotFoundError):
        get(remote(os.getcwd).remote())


@pytest.mark.parametrize("kind", ["remote", "Executor"])
def test_annotations_may_name_what_only_type_checkers_know(kind):
    # Before Python 3.14 they have to be asked to be lazy.
    lazy = "" if sys.version_info >= (3, 14) else "from __future__ import annotations\n"
    scope = notebook(
        f"{lazy}@dataclasses.dataclass\nclass Box:\n item: Unknown\n"
        " def open(self) -> Unknown: return self.item\n"
        "def helper(x: Unknown, *, y=1) -> np.nothing: return Box(x + y).open()\n"
        "def f(x: Unknown, n: int) -> list[Unknown]: return [helper(x)] * n"
    )
    if kind == "Executor":
        with brokerd.Executor(1) as executor:
            assert executor.submit(scope["f"], 1, 2).result() == [2, 2]
        return
    f = remote(scope["f"])
    assert get(f.remote(1, 2)) == [2, 2]
    with pytest.raises(TypeError, match="must be int, not str"):
        f.remote(1, "2")
