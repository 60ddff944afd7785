"""Trains a small network on scikit-learn's handwritten digits, with brokerd's loader and torch's.

Both shuffle alike, so both runs see the same batches and end at the same loss.
Needs torch and scikit-learn.
"""

import torch
from brokerd.data import DataLoader
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

EPOCHS = 5
HELD_OUT = 300


def train(loader_class: type, training: TensorDataset) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loader = loader_class(training, 32, shuffle=True, num_workers=2, persistent_workers=True)
    for _ in range(EPOCHS):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    return model


def main() -> None:
    # The model is too small to gain from threads.
    torch.set_num_threads(1)
    digits = load_digits()
    images = torch.tensor(digits.data / 16, dtype=torch.float32)
    labels = torch.tensor(digits.target)
    training = TensorDataset(images[HELD_OUT:], labels[HELD_OUT:])

    for name, loader_class in [("brokerd", DataLoader), ("torch", torch.utils.data.DataLoader)]:
        scores = train(loader_class, training)(images[:HELD_OUT]).detach()
        loss = nn.functional.cross_entropy(scores, labels[:HELD_OUT])
        accuracy = (scores.argmax(1) == labels[:HELD_OUT]).float().mean()
        print(f"{name:8} held-out loss {loss:.6f} accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
