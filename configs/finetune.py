"""Tunes any model in `train.init_from` on `data.source`, in full or with `train.lora_rank`.

Each `auto` is chosen from the model and the data, and a number takes its place. docs/tuning.md has the rules.
"""

from ml_collections import ConfigDict

import gptjax


def get_config() -> ConfigDict:
    config = gptjax.default_config()
    config.data.update(val_fraction=0.05, document_masks=True)
    config.optimizer.update(learning_rate="auto", warmup_steps="auto", schedule="linear", final_fraction=0.0)
    config.optimizer.update(weight_decay=0.0)
    config.train.update(steps="auto", batch_size="auto", sequence_length="auto", eval_every="auto")
    config.train.update(eval_tokens=16_384, final_eval_tokens=262_144, sample_tokens=0)
    return config
