"""A model of equations, a line a document and a symbol a token, with the modern recipe."""

from ml_collections import ConfigDict

import gptjax

VARIANTS = ("full", "quick")


def get_config(variant: str = "full") -> ConfigDict:
    config = gptjax.default_config()
    config.model.update(num_layers=3, d_model=96, num_heads=4, context_length=128)
    config.model.update(norm="rmsnorm", norm_scale=False, embedding_norm=True, qk_norm=True, positions="rope")
    config.model.update(mlp="relu2", mlp_bias=False, attention_out_bias=False, zero_init=True)
    config.data.update(tokenizer="word", document_masks=True)
    config.optimizer.update(name="muon", learning_rate=6e-3, muon_momentum=0.9)
    config.optimizer.update(warmup_steps=0, schedule="linear", final_fraction=0.0)
    config.train.update(steps=3000, batch_size=16, checkpoint_every=500, eval_every=500, eval_tokens=8192)
    config.train.update(keep_checkpoints=100, keep_best=False, checkpoint_minutes=0)
    if variant == "quick":
        config.model.update(num_layers=1, d_model=64, context_length=32)
        config.optimizer.learning_rate = 1.5e-2
        config.train.update(steps=400, checkpoint_every=200)
    return config
