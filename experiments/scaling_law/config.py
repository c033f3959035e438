"""Two-layer GPTs of Python's standard library. With muP, one learning rate serves every width."""

from ml_collections import ConfigDict

import gptjax

VARIANTS = ("full", "quick")


def get_config(variant: str = "full") -> ConfigDict:
    config = gptjax.default_config()
    config.model.update(num_layers=2, d_model=64, context_length=64, tie_embeddings=True, mup_base_width=64)
    config.model.update(positions="rope", norm="rmsnorm", mlp="relu2", mlp_bias=False, attention_out_bias=False)
    config.model.update(qk_norm=True, embedding_norm=True, norm_scale=False, zero_init=True)
    config.data.update(source="python_stdlib", tokenizer="bpe", vocab_size=512)
    config.optimizer.update(name="muon", learning_rate=8e-3, muon_momentum=0.9)
    config.optimizer.update(warmup_steps=0, schedule="linear", final_fraction=0.0)
    config.train.update(batch_size=16, eval_every=0, eval_tokens=65_536, final_eval_tokens=65_536)
    if variant == "quick":  # The model without attention, which compiles fastest.
        config.model.update(architecture="toy", num_layers=1, tie_embeddings=False, mup_base_width=None, init_std=0.2)
        config.data.update(tokenizer="byte", max_tokens=300_000, val_fraction=0.05)
        config.model.update(zero_init=False, embedding_norm=False)
        config.optimizer.update(name="adamw", warmup_steps=2)
        config.train.update(batch_size=4, eval_tokens=4096, final_eval_tokens=4096)
    return config
