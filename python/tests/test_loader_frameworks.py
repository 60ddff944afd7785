"""The loader inside the real frameworks. Each is slow to import, so one program checks it all."""

import importlib.util
from pathlib import Path

import pytest
from support import DEADLINE

PROGRAMS = {
    "in_lightning": ["lightning"],
    "in_accelerate": ["accelerate"],
    "in_transformers": ["accelerate", "transformers"],
    "with_stateful_packages": ["datasets", "torchdata"],
}


@pytest.mark.timeout(12 * DEADLINE)
@pytest.mark.usefixtures("daemon")
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_loader(program, programs, tmp_path):
    for package in PROGRAMS[program]:
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
    process = programs.start(
        f"import checks, {program}; checks.main({program})",
        PYTHONPATH=str(Path(__file__).parent / "frameworks"),
        HF_HOME=str(tmp_path),
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",
    )
    output, errors = process.communicate(timeout=10 * DEADLINE)
    assert process.returncode == 0, output + errors
    assert "passed" in output
