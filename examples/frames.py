"""Reads the frames that frames.cpp draws, as NumPy arrays and without a copy."""

import brokerd

frames = brokerd.Queue(4, name="camera")

for number in range(30):
    frame = frames.get(timeout=30)
    assert frame[100, 200].tolist() == [number, 100, 200]

print(f"{number + 1} frames of {frame.shape} {frame.dtype}")
