"""Loading and exporting hold the weights once, by the peak of a process's resident memory."""

import gc
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from small_models import LLAMA, same_weights, stored_model

import gptjax
from gptjax.data.tokenizers.kinds import CharTokenizer
from gptjax.storage.hf import weights
from gptjax.storage.models import export_model, open_model
from gptjax.storage.stored import StoredModel

SHAPE = {"num_layers": 12, "d_model": 1024, "num_heads": 8, "d_ff": 512, "tie_embeddings": True}
ROWS = 20_000  # The table is 28% of 279 MiB, as in Qwen2.5-0.5B.


def in_bfloat16(source, folder):
    """With a copy of the tied table as the head, as some makers store it."""
    export_model(source, folder, "hf")
    tensors = {name: x.astype(ml_dtypes.bfloat16) for name, x in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}, folder / "model.safetensors")
    return folder


def growth(work):
    """How many bytes the peak lies above the resident memory before."""

    def status(key):
        return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = status("VmRSS")
    jax.block_until_ready(work())
    return status("VmHWM") - before


def measure(folder):
    """Each peak, over the weights' bytes in float32."""
    shaped = stored_model(LLAMA, CharTokenizer("".join(map(chr, range(2**16, 2**16 + ROWS))), False), **SHAPE)
    model = StoredModel(
        shaped.config, shaped.tokenizer, lambda name, layer: np.ones(shaped.specs(layer)[name].shape, np.float32)
    )
    size = 4 * sum(spec.size for layer in model.parts for spec in model.specs(layer).values())
    half, full = in_bfloat16(model, folder / "half"), folder / "full"
    weights.SHARD_BYTES, usual = size // 3, weights.SHARD_BYTES
    export_model(model, full, "hf")
    weights.SHARD_BYTES = usual
    start = jax.jit(lambda params: params, donate_argnums=0)  # As a run's first state takes them over.
    cases = {
        "float32": lambda path: gptjax.load(path).params,
        "bfloat16": lambda path: gptjax.load(path, dtype="bfloat16").params,
        "int8": lambda path: gptjax.load(path, quantize="int8").params,
        "training": lambda path: start(open_model(path).read_params()),
        "export": lambda path: export_model(open_model(path), f"{path}-out", "hf").bytes,
    }
    return {key: [growth(lambda p=path, f=f: f(p)) / size for path in (half, full)] for key, f in cases.items()}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak from /proc.")
def test_no_way_in_or_out_holds_two_copies(tmp_path):
    code = "import json, pathlib, sys; sys.path[:0] = sys.argv[2:]; from test_peak_memory import measure\n"
    code += "print(json.dumps(measure(pathlib.Path(sys.argv[1]))))"
    command = [sys.executable, "-c", code, tmp_path, *Path(__file__).parents[:2]]
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # So that what one case frees is no room for the next.
    peaks = json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)
    # The least is what the result takes, or for an export the table. From float32 files, int8 needs the table too.
    bounds = {"float32": (1, 1.25), "bfloat16": (0.5, 0.65), "int8": (0.25, 0.49), "training": (1, 1.3)}
    for key, (least, most) in (bounds | {"export": (0.28, 0.55)}).items():
        assert all(0.9 * least < peak < most for peak in peaks[key]), peaks


def test_a_bfloat16_file_gives_what_its_float32_form_gives(tmp_path):
    stored = open_model(in_bfloat16(stored_model(LLAMA, tie_embeddings=True), tmp_path))
    widened = StoredModel(stored.config, stored.tokenizer, lambda name, layer: stored.read(name, layer))
    assert same_weights(stored.quantized("int8"), widened.quantized("int8"))
    for read in (StoredModel.read_params, StoredModel.read_layers, lambda model: model.read_layers("bfloat16")):
        for a, b in zip(*(jax.tree.leaves(read(model)) for model in (stored, widened)), strict=True):
            np.testing.assert_array_equal(a, b, strict=True)
