"""A small model of the Python standard library, in about a minute on two cores.

The blocks are nanochat's, and Muon trains them.
"""

from ml_collections import ConfigDict

import gptjax


def get_config() -> ConfigDict:
    config = gptjax.default_config()
    config.model.update(num_layers=2, d_model=128, num_heads=4, context_length=64)
    config.model.update(norm="rmsnorm", norm_scale=False, embedding_norm=True, qk_norm=True, positions="rope")
    config.model.update(mlp="relu2", mlp_bias=False, attention_out_bias=False, zero_init=True)
    config.data.update(source="python_stdlib", tokenizer="bpe", vocab_size=2048)
    config.optimizer.update(name="muon", learning_rate=8e-3, muon_momentum=0.9)
    config.optimizer.update(warmup_steps=0, schedule="linear", final_fraction=0.0)
    config.train.update(steps=600, batch_size=16, eval_every=200, eval_tokens=16_384, sample_tokens=120)
    return config
