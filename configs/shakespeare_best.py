"""A low loss on Tiny Shakespeare in the time of nanoGPT's CPU recipe, with a model that transformers can load.

It is `shakespeare_fast`, made larger and longer, and was tuned in the same way.
"""

from ml_collections import ConfigDict

import gptjax


def get_config() -> ConfigDict:
    config = gptjax.load_config("shakespeare_fast")
    config.model.update(num_layers=3, d_model=96, num_heads=2, context_length=128, init_std=0.06)
    config.optimizer.update(learning_rate=7.5e-3, muon_rms=0.4, weight_decay=0.06, decay_fraction=0.7)
    config.train.update(steps=850, batch_size=16)
    return config
