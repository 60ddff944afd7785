"""A trainer that only takes batches, and checks the first and the last sample of each."""

import io

import numpy as np
import torch

from . import timing

SHAPE = (3, 224, 224)
BATCH_SIZE = 64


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


def main() -> None:
    job = timing.job()
    torch.set_num_threads(1)
    dataset = {"ready": Ready, "filled": Filled, "jpeg": Jpeg}[job.dataset]()
    if job.loader == "brokerd":
        from brokerd.data import DataLoader
    else:
        from torch.utils.data import DataLoader
    batches = iter(DataLoader(dataset, BATCH_SIZE, num_workers=2))

    def step(sequence: int) -> None:
        images, labels = next(batches)
        for row in (0, BATCH_SIZE - 1):
            index = sequence * BATCH_SIZE + row
            assert labels[row] == index and images[row, -1, -1, -1] == dataset.last_value(index)

    # Batches come in bursts, so a window holds many times as many as are prefetched.
    timing.rate(step, warm_up=16, stride=32)


if __name__ == "__main__":
    main()
