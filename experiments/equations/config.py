"""A model of equations, a line a document and a symbol a token, with the recipe of `modern`."""

from ml_collections import ConfigDict

import gptjax

VARIANTS = ("full", "quick")


def get_config(variant: str = "full") -> ConfigDict:
    config = gptjax.load_config("modern:2")
    config.model.update(num_layers=3, d_model=96, context_length=128, ngram_rows=8192)
    config.data.update(tokenizer="word", document_masks=True)
    config.optimizer.update(learning_rate=5e-3, muon_momentum=0.85, weight_decay=0.06, ngram_decay=0.7)
    config.train.update(steps=3000, batch_size=16, checkpoint_every=500, eval_every=500, eval_tokens=8192)
    config.train.update(keep_checkpoints=100, keep_best=False, checkpoint_minutes=0)
    if variant == "quick":
        config.model.update(num_layers=1, d_model=64, context_length=32)
        config.optimizer.learning_rate = 1.5e-2
        config.train.update(steps=400, checkpoint_every=200)
    return config
