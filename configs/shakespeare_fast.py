"""The quickest way to the loss of nanoGPT's CPU recipe on Tiny Shakespeare.

It was tuned with the last tenth of the training text held out. The blocks are nanochat's.
"""

from ml_collections import ConfigDict

import gptjax


def get_config() -> ConfigDict:
    config = gptjax.default_config()
    config.model.update(num_layers=2, d_model=64, num_heads=2, context_length=32, vocab_size=65, init_std=0.08)
    config.model.update(norm="rmsnorm", norm_scale=False, embedding_norm=True, qk_norm=True, positions="rope")
    config.model.update(mlp="relu2", mlp_bias=False, attention_out_bias=False, zero_init=True)
    config.data.update(source="tiny_shakespeare", tokenizer="char", val_fraction=0.1)
    config.optimizer.update(name="muon", learning_rate=2e-2, muon_momentum=0.85, beta1=0.8, beta2=0.99)
    config.optimizer.update(weight_decay=0.03, warmup_steps=0, schedule="wsd", decay_fraction=0.6, final_fraction=0.0)
    config.train.update(steps=240, batch_size=48, log_every=50, eval_every=0, sample_tokens=0)
    return config
