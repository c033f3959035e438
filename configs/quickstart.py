"""What `make run` trains: `modern` on the source of Python's standard library, in a minute or two."""

from ml_collections import ConfigDict

import gptjax


def get_config() -> ConfigDict:
    config = gptjax.load_config("modern:2")
    config.model.update(d_model=96, num_heads=3, context_length=128, ngram_rows=32_768)
    config.optimizer.update(learning_rate=9e-3, muon_momentum=0.85)
    config.train.update(steps=1000, batch_size=16, log_every=50, eval_every=250, sample_tokens=100)
    config.train.sample_prompts = ("def read_config(path):\n", "class Stack:\n\n    def __init__(self")
    return config
