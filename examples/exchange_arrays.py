"""Exchanges bytes and arrays with a Rust program, without pickle.

Start `brokerd` and `cargo run --example exchange_arrays`, then run this.
"""

import brokerd
import numpy as np

matrices, sums = brokerd.Queue(name="matrices"), brokerd.Queue(name="sums")

matrices.put(b"ones")
matrices.put(np.ones((3, 1000), dtype=np.float32))

print(sums.get().decode(), sums.get(), repr(sums.get()))
