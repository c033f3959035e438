"""A small model of English, with the recipe of `modern`. It meets each sentence many times, hence the strong decay."""

from ml_collections import ConfigDict

import gptjax

VARIANTS = ("full", "quick")


def get_config(variant: str = "full") -> ConfigDict:
    config = gptjax.load_config("modern:2")
    config.model.update(num_layers=3, context_length=64, ngram_rows=32_768)
    config.data.update(val_fraction=0.03, document_masks=True)
    config.optimizer.update(learning_rate=5e-3, muon_momentum=0.85, weight_decay=0.22, ngram_decay=6.0)
    config.train.update(steps=2000, batch_size=32, checkpoint_every=200, eval_every=200, eval_tokens=8192)
    config.train.update(keep_checkpoints=100, keep_best=False, checkpoint_minutes=0, final_eval_tokens=65_536)
    if variant == "quick":
        config.model.update(num_layers=1, d_model=32, context_length=32, ngram_rows=4096)
        config.data.vocab_size = 512
        config.train.update(steps=100, batch_size=16, checkpoint_every=50)
    return config
