"""The shipped `finetune` on GPT-2, for a quarter of an epoch of pairs."""

from ml_collections import ConfigDict

import gptjax

VARIANTS = ("full", "quick")


def get_config(variant: str = "full") -> ConfigDict:
    config = gptjax.load_config("finetune")
    config.data.update(prompt_template="{mr}\n", text_field="ref", val_fraction=0.02)
    config.train.update(init_from="openai-community/gpt2", lora_rank=8, epochs=0.25, batch_size=4)
    config.train.update(log_every=1, eval_every=0)
    if variant == "quick":
        config.train.update(epochs=None, steps=4, batch_size=1, final_eval_tokens=256)
    return config
