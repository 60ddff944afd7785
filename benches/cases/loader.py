"""The DataLoader beside torch's, with two workers and batches of 64 x 3 x 224 x 224 float32."""

from functools import partial

from harness.model import MEMORY, Case, Metric, Target
from harness.processes import Figures
from harness.trial import Trial

BATCHES = Metric("rate", "batches/s")
CPU = Metric("cpu", "CPU, ms/batch", 1e3)


def run(loader: str, dataset: str, trial: Trial) -> Figures:
    trial.tools.require("torch")
    if dataset == "jpeg":
        trial.tools.require("PIL")
    if loader == "brokerd":
        trial.start_brokerd()
    return trial.measure(trial.start_python("loader", loader=loader, dataset=dataset))


def case(dataset: str, title: str, at_least: float) -> Case:
    return Case(
        "python",
        f"loader-{dataset}",
        f"batches of 64 images from two workers, {title}",
        {loader: partial(run, loader, dataset) for loader in ("brokerd", "torch")},
        [BATCHES, CPU, MEMORY],
        [Target(BATCHES, "torch", at_least=at_least)],
    )


CASES = [
    case("ready", "each a ready tensor", 8),
    case("filled", "each newly filled", 3),
    case("jpeg", "each decoded from a JPEG", 1),
]
