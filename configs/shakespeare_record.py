"""The lowest loss on Tiny Shakespeare in the time that nanoGPT's CPU recipe takes.

It is `shakespeare_best`, narrower and with the convolution and the n-grams of `modern`, and was tuned in the same way.
"""

from ml_collections import ConfigDict

import gptjax


def get_config() -> ConfigDict:
    config = gptjax.load_config("shakespeare_best")
    config.model.update(d_model=64, convolution=4, ngram_length=5)
    config.optimizer.update(learning_rate=1e-2, weight_decay=0.1, ngram_decay=2.0)
    config.train.steps = 1100
    return config
