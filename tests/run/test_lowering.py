"""JAX's own half of compiling for eight TPUs or GPUs. `make check-tpu` and `make check-cuda` add the compilers'."""

import dataclasses
import functools
import json
import re

import jax
import numpy as np
import pytest

import gptjax
from gptjax.ops import accelerators, attention, sharding
from gptjax.ops.mask import Mask
from gptjax.run.mesh import make_mesh
from gptjax.training.step import train_step

SMALL = {"model.num_layers": 2, "model.d_model": 128, "model.num_heads": 2, "model.context_length": 256}
SMALL |= {"model.vocab_size": 640, "train.batch_size": 16, "train.microbatch_size": 1, "train.scan_layers": True}
MASKS = {"data.document_masks": True}
# The platform, the config and the overrides; then how often a layer runs attention's forward kernel.
CASES = {
    "tpu-float32": ("tpu", "125m", {"train.remat": "full"}, 2),
    "tpu-three-axes": ("tpu", "gpt2_modern", MASKS | {"mesh.fsdp": 2, "mesh.tensor": 2}, 1),
    "tpu-two-axes": ("tpu", "gpt2", {"mesh.fsdp": 2, "train.remat": "matmuls"}, 1),
    "tpu-window": ("tpu", "125m", {"model.sliding_window": 100}, 1),
    "cuda-window": ("cuda", "gpt2", {"model.sliding_window": 100}, 1),
    "cuda-two-axes": ("cuda", "gpt2", MASKS | {"mesh.tensor": 2, "train.remat": "matmuls"}, 1),
}
ROWS = np.arange(8, dtype=np.float32).reshape(8, 1, 1, 1)
KERNELS = {"tpu": ('"splash_mha_fwd', '"splash_mha_dkv'), "cuda": ("Softmax(", "SoftmaxBackward(")}


def lowered(platform, name, overrides, _):
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    attention.splash_obstacle = attention.cudnn_obstacle = lambda *_: None  # The devices are CPUs.
    cudnn.check_cudnn_version = lambda: 91_900
    kernel = {"train.attention_kernel": "splash" if platform == "tpu" else "cudnn"}
    config = gptjax.load_config(f"{name}:full", SMALL | overrides | kernel)
    trainer, ids = gptjax.Trainer(config, segmented=config.data.document_masks), np.zeros((16, 256), np.int32)
    batch = trainer.put(gptjax.Batch(ids, ids, ids.astype(np.float32), ids if config.data.document_masks else None))
    execution = dataclasses.replace(trainer.model.execution, platform="tpu" if platform == "tpu" else "gpu")
    model = trainer.model.clone(execution=execution)
    step = jax.jit(functools.partial(train_step, trainer.config, model, trainer.optimizer, trainer.passes))
    with jax.set_mesh(trainer.mesh):
        return step.trace(trainer.abstract_state, batch).lower(lowering_platforms=(platform,)).as_text()


def kernel_gradient():
    """Of each row's `w * ROWS**2`. Cotangents that crossed between replicas would pair one's rows with another's."""

    def gradient(w, x):
        return jax.grad(lambda w: accelerators._per_device(lambda q, k, *_: q * k, x * w, x, x, Mask()).sum())(w)

    with jax.set_mesh(make_mesh((4, 2, 1), jax.devices())):
        return jax.jit(functools.partial(sharding.sum_over_replicas, gradient))(1.0, ROWS).item()


@pytest.fixture(scope="module")
def programs():
    from runs import finish, spawn  # The script has no need of it, nor the path to it.

    return json.loads(finish(spawn(program=[__file__], devices=8))[0])


@pytest.mark.parametrize("case", CASES)
def test_the_step_lowers_with_the_vendors_attention_both_ways(programs, case):
    platform, *_, forward = CASES[case]
    assert "num_partitions = 8" in programs[case]
    assert [programs[case].count(kernel) for kernel in KERNELS[platform]] == [forward, 1]
    assert "splash_mha_dq" not in programs[case]  # The one backward kernel gives all three gradients.


def test_cudnn_is_told_the_window(programs):
    lengths = re.findall(r"sliding_window_length\\22: (\d+)", programs["cuda-window"])
    assert lengths == ["100", "100"]


def test_a_tpu_embeds_by_a_product_in_bfloat16(programs):
    assert [case for case in CASES if "one_hot" in programs[case]] == ["tpu-three-axes", "tpu-two-axes"]


def test_a_kernel_inside_a_replica_gets_the_right_gradient(programs):
    assert programs["gradient"] == pytest.approx(np.square(ROWS).sum(), rel=1e-5)


if __name__ == "__main__":
    print(json.dumps({name: lowered(*case) for name, case in CASES.items()} | {"gradient": kernel_gradient()}))
