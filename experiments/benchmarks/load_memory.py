"""The peak resident memory of loading a model, of starting a run from it, and of exporting it. Needs Linux.

python experiments/benchmarks/load_memory.py MODEL
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import jax

from gptjax.storage.models import export_model, open_model

CASES = {
    "load, float32": lambda stored, _: stored.read_layers(),
    "load, bfloat16": lambda stored, _: stored.read_layers("bfloat16"),
    "load, int8": lambda stored, _: stored.quantized("int8").read_layers(),
    "the weights of a run": lambda stored, _: stored.read_params(),
    "export, hf": lambda stored, folder: export_model(stored, folder, "hf"),
    "export, gptjax": lambda stored, folder: export_model(stored, folder),
}


def mebibytes(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(model, case):
    """Beyond what Python, JAX and the tokenizer take."""
    stored = open_model(model)
    jax.device_put(len(stored.specs(0)))
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = mebibytes("VmRSS")
    with tempfile.TemporaryDirectory() as folder:
        result = jax.block_until_ready(CASES[case](stored, folder))
    held = sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(result)) / 2**20
    print(f"{case:22} peak {mebibytes('VmHWM') - before:6,.0f} MiB, for {held:6,.0f} MiB of weights")


if __name__ == "__main__":
    if sys.argv[2:]:
        measure(*sys.argv[1:])
    else:
        for case in CASES:  # A process each, since what one frees would be room for the next.
            subprocess.run([sys.executable, __file__, sys.argv[1], case], check=True)
