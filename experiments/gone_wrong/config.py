"""A small model of bytes, without QK-norm. Its norms have no weights, so a branch may switch QK-norm on."""

from ml_collections import ConfigDict

import gptjax

VARIANTS = ("full", "quick")


def get_config(variant: str = "full") -> ConfigDict:
    config = gptjax.default_config()
    config.model.update(num_layers=4, d_model=64, num_heads=4, context_length=128)
    config.model.update(norm="rmsnorm", norm_scale=False, positions="rope")
    config.data.tokenizer = "byte"
    config.optimizer.update(learning_rate=3e-3, schedule="wsd", weight_decay=0.0, beta2=0.99)
    config.train.update(steps=1200, batch_size=4, log_every=10, eval_every=50, eval_tokens=8192)
    config.train.update(checkpoint_every=0, keep_best=False, sample_tokens=0)
    if variant == "quick":
        config.model.update(num_layers=1, d_model=32, num_heads=2, context_length=64)
        config.optimizer.warmup_steps = 10
        config.train.update(steps=240, batch_size=2, eval_every=20, eval_tokens=1024, final_eval_tokens=1024)
    return config
