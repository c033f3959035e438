"""A small GPT of Tiny Shakespeare's characters, with 8 experts in each layer. Import extension.py first."""

from ml_collections import ConfigDict

import gptjax

VARIANTS = ("full", "quick")


def get_config(variant: str = "full") -> ConfigDict:
    config = gptjax.default_config()
    config.model.update(num_layers=2, d_model=64, num_heads=4, context_length=64, positions="rope")
    config.model.update(mlp="experts", d_ff=64, mlp_bias=False)
    config.data.update(source="tiny_shakespeare", tokenizer="char", val_fraction=0.1)
    config.optimizer.update(learning_rate=6e-3, warmup_steps=30, schedule="linear", final_fraction=0.0)
    config.train.update(steps=800, batch_size=16, eval_every=100, eval_tokens=8192, keep_best=False, sample_tokens=0)
    if variant == "quick":
        config.model.update(d_model=16, num_heads=2, d_ff=16, context_length=16)
        config.optimizer.warmup_steps = 5
        config.train.update(steps=60, eval_every=30, eval_tokens=1024, final_eval_tokens=1024)
    return config
