"""The package as users install it: from the checkout, from git and from a wheel."""

import os
import subprocess
import sys
import venv

import pytest
from support import COMMANDS, ROOT

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

PIP = [sys.executable, "-m", "pip", "--quiet"]

PROGRAM = """
    import importlib.resources, sys, brokerd, brokerd.aio
    q = brokerd.Queue()
    q.put({"through": "a private daemon"})
    files = importlib.resources.files(brokerd)
    assert (files / "py.typed").is_file() and (files / "_native.pyi").is_file()
    print(q.get()["through"], brokerd.__file__.startswith(sys.prefix))
"""


@pytest.mark.parametrize("source", ["checkout", "git"])
def test_the_package_works_outside_the_checkout(source, tmp_path, programs):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    # These are the two halves of `pip install`. Apart, the first can reuse what is compiled.
    reuse = {
        "PATH": f"{COMMANDS}{os.pathsep}{os.environ['PATH']}",
        "CARGO_TARGET_DIR": os.environ.get("CARGO_TARGET_DIR", str(ROOT / "target")),
        "MATURIN_PEP517_ARGS": "--locked --profile dev",
    }
    location = ROOT if source == "checkout" else f"git+{ROOT.as_uri()}"
    build = [*PIP, "wheel", "--no-build-isolation", "--wheel-dir", tmp_path, location]
    subprocess.run(build, env=os.environ | reuse, check=True)
    (wheel,) = tmp_path.glob("brokerd-*-abi3-*.whl")
    venv.create(tmp_path / "venv", symlinks=True)
    commands = tmp_path / "venv/bin"
    subprocess.run([*PIP, "--python", commands / "python", "install", wheel], check=True)

    assert programs.run(PROGRAM, python=commands / "python") == "a private daemon True"
    for command in ["brokerd", "brokerctl"]:
        version = subprocess.check_output([commands / command, "--version"], text=True)
        assert version.split() == [command, wheel.name.split("-")[1]]
