"""The lowest loss on Tiny Shakespeare in the time that nanoGPT's CPU recipe takes.

It is `shakespeare_best` with the convolution and the n-grams of `modern`, and was tuned in the same way.
"""

from ml_collections import ConfigDict

import gptjax


def get_config() -> ConfigDict:
    config = gptjax.load_config("shakespeare_best")
    config.model.update(num_heads=3, convolution=4, ngram_length=5)
    config.optimizer.update(learning_rate=8e-3, weight_decay=0.15, ngram_decay=2.5)
    config.train.update(steps=1200, batch_size=16)
    return config
