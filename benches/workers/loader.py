"""A trainer that only takes batches, and checks the first and the last sample of each."""

import io
import logging
import signal
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import numpy as np
import torch

from . import timing

SHAPE = (3, 224, 224)
BATCH_SIZE = 64

# Batches come in bursts, so a window holds many times as many as are prefetched.
WARM_UP, STRIDE = 16, 32

Check = Callable[[int, Any], None]


class Ready:
    def __init__(self) -> None:
        self.image = torch.rand(SHAPE)

    def __len__(self) -> int:
        return 1 << 30

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.load(index), index

    def load(self, index: int) -> torch.Tensor:
        return self.image

    def last_value(self, index: int) -> float:
        return float(self.image[-1, -1, -1])


class Filled(Ready):
    def load(self, index: int) -> torch.Tensor:
        return torch.full(SHAPE, self.last_value(index))

    def last_value(self, index: int) -> float:
        return float(index % 1000)


class Jpeg(Ready):
    """Decodes a synthetic picture of ImageNet's usual size, and scales it."""

    def __init__(self) -> None:
        from PIL import Image

        noise = np.random.default_rng(0).integers(256, size=(94, 125, 3), dtype=np.uint8)
        self.file = io.BytesIO()
        Image.fromarray(noise).resize((500, 375)).save(self.file, "JPEG", quality=90)
        self.image = self.load(0)

    def load(self, index: int) -> torch.Tensor:
        from PIL import Image

        picture = Image.open(self.file).resize(SHAPE[1:], Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(picture)).permute(2, 0, 1).contiguous() / 255


def run_alone(loader: Iterable[Any], check: Check) -> None:
    batches = iter(loader)
    timing.rate(lambda sequence: check(sequence, next(batches)), warm_up=WARM_UP, stride=STRIDE)


def run_prepared(loader: Iterable[Any], check: Check) -> None:
    from accelerate import Accelerator

    run_alone(Accelerator(cpu=True).prepare(loader), check)


def run_under_lightning(loader: Iterable[Any], check: Check) -> None:
    """Lightning owns the loop, so the step keeps the window that `timing.rate` would."""
    import lightning

    seconds = timing.job().seconds

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.automatic_optimization = False

        def configure_optimizers(self) -> None:
            pass

        def training_step(self, batch: Any, sequence: int) -> None:
            check(sequence, batch)
            # The first stride warms up.
            if sequence == STRIDE:
                timing.report()
                self.started = perf_counter()
            elif sequence > STRIDE and sequence % STRIDE == 0:
                elapsed = perf_counter() - self.started
                if elapsed >= seconds:
                    timing.report(rate=(sequence - STRIDE) / elapsed)
                    while True:
                        signal.pause()

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(Module(), loader)


def main() -> None:
    job = timing.job()
    torch.set_num_threads(1)
    dataset = {"ready": Ready, "filled": Filled, "jpeg": Jpeg}[job.dataset]()
    if job.loader == "brokerd":
        from brokerd.data import DataLoader
    else:
        from torch.utils.data import DataLoader

    def check(sequence: int, batch: Any) -> None:
        images, labels = batch
        for row in (0, BATCH_SIZE - 1):
            index = sequence * BATCH_SIZE + row
            assert labels[row] == index and images[row, -1, -1, -1] == dataset.last_value(index)

    run = {None: run_alone, "accelerate": run_prepared, "lightning": run_under_lightning}
    run[job.framework](DataLoader(dataset, BATCH_SIZE, num_workers=2), check)


if __name__ == "__main__":
    main()
