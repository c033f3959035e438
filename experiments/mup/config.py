"""A classic GPT of Tiny Shakespeare's characters, trained by AdamW. It widens by adding heads."""

from ml_collections import ConfigDict

import gptjax

VARIANTS = ("full", "quick")


def get_config(variant: str = "full") -> ConfigDict:
    config = gptjax.default_config()
    config.model.update(num_layers=2, d_model=64, num_heads=1, context_length=64)
    config.data.update(source="tiny_shakespeare", tokenizer="char", val_fraction=0.1)
    config.optimizer.update(warmup_steps=20, schedule="linear", final_fraction=0.0, weight_decay=0.0)
    config.train.update(steps=200, batch_size=8, eval_every=0, eval_tokens=16_384, final_eval_tokens=16_384)
    if variant == "quick":
        config.model.update(num_layers=1, context_length=16)
        config.optimizer.warmup_steps = 2
        config.train.update(steps=20, eval_tokens=1024, final_eval_tokens=1024)
    return config
