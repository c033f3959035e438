"""JAX's own half of compiling for a TPU, which needs no TPU library. `make check-tpu` also runs the compiler's half."""

import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import gptjax
from gptjax.ops import attention
from gptjax.training.step import train_step

SMALL = {"model.num_layers": 2, "model.d_model": 128, "model.num_heads": 2, "model.context_length": 256}
SMALL |= {"model.vocab_size": 512, "train.batch_size": 16, "train.microbatch_size": 1, "train.scan_layers": True}
CASES = {
    "125m": {"train.remat": "full"},
    "gpt2_modern": {"mesh.fsdp": 2, "mesh.tensor": 2, "data.document_masks": True},
}


def lowered(name):
    attention.splash_obstacle = lambda *_: None  # The devices are CPUs.
    config = gptjax.load_config(name, SMALL | CASES[name] | {"train.attention_kernel": "splash"})
    trainer, ids = gptjax.Trainer(config, segmented=config.data.document_masks), np.zeros((16, 256), np.int32)
    batch = trainer.put(gptjax.Batch(ids, ids, ids.astype(np.float32), ids if config.data.document_masks else None))
    step = jax.jit(functools.partial(train_step, trainer.config, trainer.model, trainer.optimizer, trainer.passes))
    with jax.set_mesh(trainer.mesh):
        return step.trace(trainer.abstract_state, batch).lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("name", CASES)
def test_the_step_lowers_for_eight_tpus_with_splash_both_ways(name):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    program = subprocess.check_output([sys.executable, __file__, name], env=environment, text=True)
    for part in ("num_partitions = 8", "tpu_custom_call", "splash_mha_fwd", "splash_mha_dq", "splash_mha_dkv"):
        assert part in program


if __name__ == "__main__":
    print(lowered(sys.argv[1]))
