"""Builds and finds the programs that the cases run, each when it is first needed."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from functools import cached_property
from pathlib import Path

BENCHES = Path(__file__).resolve().parent.parent
ROOT = BENCHES.parent

MATPLOTLIB = "matplotlib==3.11.*"
"""One version, so that the same figures give the same files."""


class MissingError(Exception):
    """A peer is not installed, so its row stays empty."""


class Tools:
    def __init__(self, *, build: bool) -> None:
        self._build = build
        self._modules: dict[str, bool] = {}

    @cached_property
    def brokerd(self) -> Path:
        if chosen := os.environ.get("BENCH_BROKERD"):
            return Path(chosen).resolve()
        return self._cargo(ROOT, "--bins") / "brokerd"

    @cached_property
    def brokerctl(self) -> Path:
        return _built(self.brokerd.with_name("brokerctl"))

    @cached_property
    def bridge(self) -> Path:
        return self._cargo(ROOT, "--package", "brokerd-bridge") / "brokerd-bridge"

    @cached_property
    def rust_workers(self) -> Path:
        """The directory of their programs."""
        return self._cargo(BENCHES)

    @cached_property
    def c_worker(self) -> Path:
        """`workers/stream.c`, with the shared library as `packaging/install-c` installs it."""
        prefix = BENCHES / "target" / "c"
        worker, lib = prefix / "stream", prefix / "lib"
        if self._build:
            _run(ROOT / "packaging/install-c", prefix)
            library = (f"-I{prefix}/include", f"-L{lib}", f"-Wl,-rpath,{lib}", "-lbrokerd")
            _run("cc", "-O2", BENCHES / "workers/stream.c", *library, "-o", worker)
        return _built(worker)

    @cached_property
    def nats_server(self) -> Path:
        found = shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin")
        if not found:
            raise MissingError("nats-server is not installed")
        return Path(found)

    @cached_property
    def redis_server(self) -> Path:
        found = shutil.which("redis-server")
        if not found:
            raise MissingError("redis-server is not installed")
        return Path(found)

    @cached_property
    def python(self) -> Path:
        """An environment with this checkout and the peers, on top of what BENCH_PYTHON has."""
        chosen = os.environ.get("BENCH_PYTHON", sys.executable)
        base = shutil.which(chosen)
        if not base:
            sys.exit(f"BENCH_PYTHON is {chosen!r}, which is no program; name a Python interpreter")
        digest = hashlib.sha256(os.fsencode(os.path.abspath(base))).hexdigest()[:8]
        home = BENCHES / "target" / f"python-{digest}"
        python = home / "bin" / "python"
        if not self._build:
            return _built(python)
        if not python.exists():
            _run(base, "-m", "venv", home)
            sites = _output(base, "-c", "import site; print(*site.getsitepackages(), sep='\\n')")
            (next(home.glob("lib/*/site-packages")) / "base.pth").write_text(sites)
        install = (python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check")
        # One at a time, so that a peer that does not install costs only its own rows.
        for requirement in (BENCHES / "requirements.txt").read_text().split():
            subprocess.run([*install, requirement], stdout=sys.stderr, check=False)
        # Where the base has maturin, pip installs none, and its program is beside the base's.
        path = os.pathsep.join([str(python.parent), os.environ["PATH"], os.path.dirname(base)])
        _run(*install, "--no-build-isolation", "--no-deps", "--force-reinstall", ROOT, PATH=path)
        return python

    @cached_property
    def plotter(self) -> Path:
        """A Python with matplotlib. It is apart from the other, so that drawing builds nothing."""
        home = BENCHES / "target" / "plotter"
        python = home / "bin" / "python"
        if not python.exists():
            _run(sys.executable, "-m", "venv", home)
        _run(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", MATPLOTLIB)
        return python

    def require(self, module: str) -> None:
        """Raises `MissingError` unless the benchmarks' Python has `module`."""
        if module not in self._modules:
            find = "import importlib.util as u, sys; print(bool(u.find_spec(sys.argv[1])))"
            self._modules[module] = _output(self.python, "-I", "-c", find, module) == "True\n"
        if not self._modules[module]:
            raise MissingError(f"`{module}` is not installed; set BENCH_PYTHON to one that has it")

    def _cargo(self, workspace: Path, *options: str) -> Path:
        manifest = ("--manifest-path", workspace / "Cargo.toml")
        if self._build:
            _run("cargo", "build", "--release", *options, *manifest)
        metadata = _output("cargo", "metadata", "--no-deps", "--format-version=1", *manifest)
        return _built(Path(json.loads(metadata)["target_directory"], "release"))


def _built(path: Path) -> Path:
    if not path.exists():
        sys.exit(f"{path} has not been built; run once without --no-build")
    return path


def _run(*command: str | Path, **environment: str) -> None:
    if subprocess.run(command, stdout=sys.stderr, env=os.environ | environment).returncode:
        sys.exit(f"setting up failed at: {' '.join(map(str, command))}")


def _output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)
