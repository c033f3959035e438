"""The recipe of `shakespeare_fast`, with nothing to do but train and validate."""

from ml_collections import ConfigDict

import gptjax

VARIANTS = ("full", "quick")


def get_config(variant: str = "full") -> ConfigDict:
    config = gptjax.load_config("shakespeare_fast")
    config.model.vocab_size = None
    config.train.final_eval_tokens = 131_072
    if variant == "quick":
        config.model.update(num_layers=1, d_model=16, context_length=16)
        config.train.update(steps=20, batch_size=4, eval_tokens=1024, final_eval_tokens=1024)
    return config
