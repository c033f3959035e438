"""The lowest loss on Tiny Shakespeare in the time that nanoGPT's CPU recipe takes."""

from ml_collections import ConfigDict

import gptjax


def get_config() -> ConfigDict:
    config = gptjax.default_config()
    config.model.update(num_layers=4, d_model=128, num_heads=4, context_length=64, vocab_size=65)
    config.model.update(norm="rmsnorm", norm_scale=False, embedding_norm=True, qk_norm=True, positions="rope")
    config.model.update(mlp="relu2", mlp_bias=False, attention_out_bias=False, zero_init=True)
    config.data.update(source="tiny_shakespeare", tokenizer="char", val_fraction=0.1)
    config.optimizer.update(name="muon", learning_rate=6e-3, muon_momentum=0.9)
    config.optimizer.update(warmup_steps=0, schedule="linear", final_fraction=0.0)
    config.train.update(steps=800, batch_size=32, log_every=50, eval_every=0, sample_tokens=0)
    return config
