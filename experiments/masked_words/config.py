"""A small BERT over words, with the modern recipe. Import extension.py first."""

from ml_collections import ConfigDict

import gptjax

VARIANTS = ("full", "quick")


def get_config(variant: str = "full") -> ConfigDict:
    config = gptjax.default_config()
    config.model.update(num_layers=2, d_model=128, num_heads=4, context_length=32, attention="two_way")
    config.model.update(norm="rmsnorm", norm_scale=False, embedding_norm=True, qk_norm=True, positions="rope")
    config.model.update(mlp="relu2", mlp_bias=False, attention_out_bias=False, zero_init=True)
    config.model.update(tie_embeddings=True, head_bias=True)
    config.data.update(tokenizer="word", vocab_size=4096, val_fraction=0.1)
    config.optimizer.update(name="muon", learning_rate=6e-3, muon_momentum=0.9)
    config.optimizer.update(warmup_steps=0, schedule="linear", final_fraction=0.0)
    config.train.update(objective="masked_words", mask_rate=0.25, sample_tokens=0)
    config.train.update(steps=2000, batch_size=64, checkpoint_every=400, eval_every=400, eval_tokens=16_384)
    config.train.update(keep_checkpoints=100, keep_best=False, checkpoint_minutes=0)
    if variant == "quick":
        config.model.update(num_layers=1, d_model=32, num_heads=2)
        config.data.vocab_size = 256
        config.optimizer.learning_rate = 2e-2
        config.train.update(steps=700, batch_size=32, checkpoint_every=0)
    return config
