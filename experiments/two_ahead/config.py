"""A small GPT-2, trained with a second head on documents that do not see one another. Import extension.py first."""

from ml_collections import ConfigDict

import gptjax

VARIANTS = ("full", "quick")


def get_config(variant: str = "full") -> ConfigDict:
    config = gptjax.default_config()
    config.model.update(num_layers=2, d_model=64, num_heads=4, context_length=32, qkv_bias=True)
    config.data.update(tokenizer="bpe", vocab_size=512, document_masks=True, val_fraction=0.1)
    config.optimizer.update(learning_rate=6e-3, warmup_steps=50, schedule="linear", final_fraction=0.0)
    config.train.update(objective="two_ahead", steps=1200, batch_size=32, log_every=20, eval_every=0)
    config.train.update(checkpoint_every=0, keep_best=False, sample_tokens=0)
    if variant == "quick":
        config.model.update(num_layers=1, d_model=16, num_heads=2, context_length=16)
        config.optimizer.warmup_steps = 5
        config.train.update(steps=100, eval_tokens=1024, final_eval_tokens=1024)
    return config
