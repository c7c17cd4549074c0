"""Calls the operator from Python.   Usage: python check.py my_ops.so [DEVICE]"""

import sys

import numpy as np

from vdcores import graph as vg

vg.load_plugin(sys.argv[1])
device, graph = vg.Device(sys.argv[2] if len(sys.argv) > 2 else "auto"), vg.Graph()
x = np.random.default_rng(0).standard_normal((20, 301), np.float32)
gain = np.arange(301, dtype=np.float32) % 7

gains = graph.constant("gain", device.upload(gain, "bf16"))
graph.output("y", vg.call("my_norm", [graph.input("x", (20, 301)), gains], [1e-5]))
y = np.empty_like(x)
device.copy(graph.compile(device)(x=device.upload(x))["y"], y)

np.testing.assert_allclose(y, x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * gain, rtol=1e-5)
print(f"my_norm is right on {device}")
