"""The quick estimate against what the TPU compiler (libtpu 0.0.42) reported, and against sizes worked out on paper.

`make check-cuda` holds it to the GPU compiler.
"""

import runpy
from pathlib import Path

import jax
import pytest

import gptjax

MODELS = runpy.run_path(str(Path(__file__).parents[3] / "experiments/check_tpu.py"))["MODELS"]
# Model, hardware, (fsdp, tensor), microbatch, remat, batch; then the GB of arguments and temporaries.
COMPILED = [
    ("gpt2", "v4-8", (1, 1), 32, "matmuls", 512, 12.78),
    ("gpt2", "v5e-8", (1, 1), 8, "none", 512, 7.29),
    ("gpt2", "v5e-8", (1, 1), 16, "none", 512, 11.04),
    ("gpt2", "v5p-8", (1, 1), 32, "full", 128, 4.83),
    ("gpt2", "v6e-4", (2, 2), 32, "none", 512, 10.12),
    ("125m", "v5e-8", (1, 1), 4, "none", 512, 7.21),
    ("1B", "v6e-8", (4, 1), 8, "none", 512, 27.45),
    ("7B", "v5e-64", (32, 1), 1, "full", 512, 10.56),
    ("7B", "v5e-64", (32, 1), 4, "full", 512, 17.52),
    ("gpt3", "v5p-1024", (512, 1), 1, "full", 1536, 33.11),
    # The estimate's constants were fitted to the rows above, and not to these.
    ("125m", "v5e-8", (8, 1), 8, "none", 512, 8.28),
    ("125m", "v6e-4", (1, 1), 32, "full", 512, 9.05),
    ("7B", "v5e-64", (32, 1), 2, "full", 512, 12.69),
    ("1B-gqa", "v6e-16", (2, 4), 16, "full", 512, 9.01),
    ("7B", "v5p-64", (32, 1), 2, "matmuls", 64, 30.81),
]


def planned(model, hardware, mesh, microbatch, remat, batch):
    name, shape = MODELS[model]
    layout = {"mesh.fsdp": mesh[0], "mesh.tensor": mesh[1], "train.microbatch_size": microbatch}
    layout |= {"train.remat": remat, "train.batch_size": batch}
    return gptjax.plan(gptjax.load_config(name, shape | layout), hardware)


@pytest.mark.parametrize("row", COMPILED, ids=lambda row: "-".join(map(str, row[:5])))
def test_the_estimate_is_near_and_never_too_hopeful(row):
    plan, compiled = planned(*row[:-1]), row[-1] * 1e9
    if plan.remat == "matmuls":  # The figures are of a step that did not keep attention's result.
        config = gptjax.load_config(*MODELS[row[0]])
        compiled += 2 * config.model.num_layers * config.model.d_model * config.model.context_length * row[3]
    assert plan.memory_per_device == pytest.approx(compiled, rel=0.15)
    assert compiled <= plan.memory_limit or not plan.fits


@pytest.mark.parametrize("version, copies", [((0, 11, 0), 2), ((0, 11, 1), 1)])
def test_cudnns_document_mask_is_counted(monkeypatch, version, copies):
    def memory(hardware, masks):
        overrides = {"model.context_length": 8192, "train.microbatch_size": 4, "data.document_masks": masks}
        return gptjax.plan(gptjax.load_config("gpt2:full", overrides), hardware).memory_per_device

    monkeypatch.setattr(jax, "__version_info__", version)
    assert memory("h100-8", True) - memory("h100-8", False) == copies * 2 * 4 * 8192**2
    assert memory("v5p-8", True) == memory("v5p-8", False)
