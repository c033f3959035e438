"""What eight devices hand each other in a step, read from the compiled program, and that the step is still right."""

import json

import jax
import numpy as np
import pytest

import gptjax
from gptjax.ops import cross_entropy
from gptjax.research.plan import counts

pytestmark = pytest.mark.slow
V, D, PASSES = 1000, 32, 2
SMALL = {"model.num_layers": 1, "model.d_model": D, "model.num_heads": 4, "model.context_length": 16}
SMALL |= {"model.vocab_size": V, "model.dropout": 0.1, "train.batch_size": 16, "train.dtype": "float32"}
MESHES = {
    "one pass": {},
    "data": {"train.microbatch_size": 1},
    "data and fsdp": {"train.microbatch_size": 1, "mesh.fsdp": 4},
    "data and tensor": {"train.microbatch_size": 2, "mesh.tensor": 2},
}


def observe(overrides, devices):
    cross_entropy.CHUNK_LOGITS["cpu"] = 4 * V  # Several chunks a pass.
    trainer = gptjax.Trainer(gptjax.load_config("gpt2:full", SMALL | overrides), devices)
    tokens = np.random.default_rng(0).integers(V, size=(16, 17), dtype=np.int32)
    batch = gptjax.Batch(tokens[:, :-1], tokens[:, 1:], np.float32(tokens[:, 1:] % 3 > 0), None)
    state, metrics = trainer.step(trainer.initial_state(), trainer.put(batch))
    exchanges = [kernel for kernel in counts.kernels(trainer.step.as_text()) if kernel.kind == "exchange"]
    gathers = [kernel for kernel in exchanges if kernel.instruction.opcode == "all-gather"]
    alone = trainer.mesh.shape["data"] == len(devices)
    return {
        "metrics": [float(metrics["loss"]), float(metrics["grad_norm"])],
        "weights": sum(weight.addressable_shards[0].data.nbytes for weight in jax.tree.leaves(state.params)),
        "between replicas": sum(kernel.bytes for kernel in exchanges if alone or "psum" in kernel.source),
        "heads gathered": sum(kernel.runs for kernel in gathers if kernel.instruction.results[0].size == V * D),
    }


@pytest.fixture(scope="module")
def observed():
    from runs import finish, spawn  # The script has no need of it, nor the path to it.

    return json.loads(finish(spawn(program=[__file__], devices=8))[0])


@pytest.mark.parametrize("mesh", MESHES)
def test_each_gradient_crosses_between_replicas_once(observed, mesh):
    assert observed[mesh]["between replicas"] == pytest.approx(observed[mesh]["weights"], abs=16)  # And a few scalars.
    assert observed[mesh]["metrics"] == pytest.approx(observed["one device"]["metrics"], rel=1e-5)


def test_fsdp_gathers_the_head_at_most_once_a_pass(observed):
    assert 1 <= observed["data and fsdp"]["heads gathered"] <= PASSES


if __name__ == "__main__":
    eight = {name: observe(overrides, jax.devices()) for name, overrides in MESHES.items()}
    print(json.dumps(eight | {"one device": observe({}, jax.devices()[:1])}))
