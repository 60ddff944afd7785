"""The DataLoader beside torch's, with two workers and batches of 64 x 3 x 224 x 224 float32."""

from functools import partial

from harness.model import MEMORY, Case, Metric, Target
from harness.processes import Figures
from harness.trial import Trial

BATCHES = Metric("rate", "batches/s")
CPU = Metric("cpu", "CPU, ms/batch", 1e3)


def run(loader: str, dataset: str, framework: str | None, trial: Trial) -> Figures:
    trial.tools.require("torch")
    if framework:
        trial.tools.require(framework)
    if dataset == "jpeg":
        trial.tools.require("PIL")
    if loader == "brokerd":
        trial.start_brokerd()
    trainer = trial.start_python("loader", loader=loader, dataset=dataset, framework=framework)
    return trial.measure(trainer)


def case(dataset: str, title: str, at_least: float) -> Case:
    return Case(
        "python",
        f"loader-{dataset}",
        f"batches of 64 images from two workers, {title}",
        {loader: partial(run, loader, dataset, None) for loader in ("brokerd", "torch")},
        [BATCHES, CPU, MEMORY],
        [Target(BATCHES, "torch", at_least=at_least)],
    )


def framework_case(framework: str, title: str) -> Case:
    return Case(
        "python",
        f"loader-{framework}",
        f"batches of 64 ready images from two workers, {title}",
        {
            "brokerd": partial(run, "brokerd", "ready", framework),
            "brokerd-alone": partial(run, "brokerd", "ready", None),
            "torch": partial(run, "torch", "ready", framework),
        },
        [BATCHES, CPU, MEMORY],
        [Target(BATCHES, "brokerd-alone", at_least=0.85), Target(BATCHES, "torch")],
    )


CASES = [
    case("ready", "each a ready tensor", 8),
    case("filled", "each newly filled", 4),
    case("jpeg", "each decoded from a JPEG", 1),
    framework_case("lightning", "under Lightning's Trainer"),
    framework_case("accelerate", "after accelerate's prepare"),
]
