"""The quick estimate against what the CPU compiler reports, and against sizes worked out on paper.

`make check-tpu` and `make check-cuda` hold it to the other compilers.
"""

import functools

import jax
import pytest

import gptjax
from gptjax.run.memory import ERROR

L, D, F, H, T, V, B = 2, 256, 1024, 4, 256, 8192, 16
SHAPE = {"model.num_layers": L, "model.d_model": D, "model.d_ff": F, "model.num_heads": H, "model.context_length": T}
SHAPE |= {"model.vocab_size": V, "data.vocab_size": V, "train.batch_size": B, "train.microbatch_size": B}
SHAPE |= {"train.dtype": "float32", "train.remat": "none", "optimizer.name": "adamw", "model.tie_embeddings": True}
SHAPE |= {"model.norm": "rmsnorm", "model.positions": "rope", "model.mlp": "gelu", "model.qk_norm": False}
SHAPE |= {"model.qkv_bias": False, "model.attention_out_bias": False, "model.mlp_bias": False}
MATRICES = L * (4 * D * D + 2 * D * F)
PARAMETERS = MATRICES + V * D + (2 * L + 1) * D

LIKE_TINY = {"model.mlp": "relu2", "model.qk_norm": True, "model.norm_scale": False, "optimizer.name": "muon"}
CASES = {
    "plain": {},
    "gated": {"model.mlp": "swiglu", "model.num_kv_heads": 2, "model.context_length": 512, "optimizer.name": "muon"},
    "microbatches": {"train.microbatch_size": 4},
    "remat": {"train.remat": "full", "model.num_layers": 8},
    "matmuls": {"train.remat": "matmuls", "model.num_layers": 4} | LIKE_TINY,
    "wide": {"model.d_model": 1024, "model.d_ff": 4096, "train.batch_size": 2, "train.microbatch_size": 2},
    "bfloat16": {"train.dtype": "bfloat16"},
}


def planned(overrides, hardware=None, **options):
    return gptjax.plan(gptjax.load_config("125m", SHAPE | overrides), hardware, mfu=0.5, **options)


@functools.cache
def error(case):
    """The estimate's excess over the compiler's account of the step, which knows of no checkpoint."""
    plan = planned(CASES[case], compile=True)
    return (plan.memory_per_device - plan.memory["checkpoint_copy"]) / plan.compiled["bytes"] - 1


def cases(**misses):
    """The estimate's known misses are expected to fail, so that mending one shows too."""
    marks = {case: pytest.mark.xfail(reason=why, raises=AssertionError, strict=True) for case, why in misses.items()}
    return [pytest.param(case, marks=marks.get(case, ())) for case in CASES]


@pytest.mark.one_version
@pytest.mark.parametrize("case", cases(bfloat16="about 28% under"))
def test_the_estimate_is_not_too_hopeful(case):
    assert error(case) >= -ERROR


@pytest.mark.one_version
@pytest.mark.parametrize("case", cases(matmuls="about 25% over", wide="about 29% over"))
def test_the_estimate_is_not_too_wary(case):
    assert error(case) <= ERROR


@pytest.mark.parametrize(("optimizer", "moments"), [("adamw", 2 * PARAMETERS), ("muon", 2 * PARAMETERS - MATRICES)])
def test_the_state_is_four_bytes_a_weight_and_moment(optimizer, moments):
    memory = planned({"optimizer.name": optimizer}).memory
    assert memory["weights"] == memory["gradients"] == 4 * PARAMETERS
    assert memory["optimizer"] == 4 * moments
    assert memory["checkpoint_copy"] == 4 * (PARAMETERS + moments)


@pytest.mark.parametrize(("fsdp", "tensor"), [(1, 1), (8, 1), (2, 4)])
def test_a_device_holds_its_share_of_the_weights_and_every_norm(fsdp, tensor):
    memory = planned({"mesh.fsdp": fsdp, "mesh.tensor": tensor, "train.microbatch_size": 2}, "v5e-8").memory
    assert memory["weights"] == 4 * ((MATRICES + V * D) // (fsdp * tensor) + (2 * L + 1) * D)
    assert "checkpoint_copy" not in memory


def test_with_full_remat_a_layer_keeps_only_its_input():
    def activations(layers):
        overrides = {"train.remat": "full", "train.dtype": "bfloat16", "model.num_layers": layers}
        return planned(overrides, "h100-1").memory["activations"]

    assert activations(L + 1) - activations(L) == 2 * B * T * D


@pytest.mark.parametrize("version, copies", [((0, 11, 0), 2), ((0, 11, 1), 1)])
def test_cudnns_document_mask_is_counted(monkeypatch, version, copies):
    def memory(hardware, masks):
        overrides = {"model.context_length": 8192, "train.microbatch_size": 4, "data.document_masks": masks}
        return gptjax.plan(gptjax.load_config("gpt2:full", overrides), hardware).memory_per_device

    monkeypatch.setattr(jax, "__version_info__", version)
    assert memory("h100-8", True) - memory("h100-8", False) == copies * 2 * 4 * 8192**2
    assert memory("v5p-8", True) == memory("v5p-8", False)
