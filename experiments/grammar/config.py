"""A small model of English, with the modern recipe. It meets each sentence many times, hence the dropout."""

from ml_collections import ConfigDict

import gptjax

VARIANTS = ("full", "quick")


def get_config(variant: str = "full") -> ConfigDict:
    config = gptjax.default_config()
    config.model.update(num_layers=3, d_model=128, num_heads=4, context_length=64, tie_embeddings=True, dropout=0.1)
    config.model.update(norm="rmsnorm", norm_scale=False, embedding_norm=True, qk_norm=True, positions="rope")
    config.model.update(mlp="relu2", mlp_bias=False, attention_out_bias=False, zero_init=True)
    config.data.update(tokenizer="bpe", vocab_size=2048, val_fraction=0.03, document_masks=True)
    config.optimizer.update(name="muon", learning_rate=6e-3, muon_momentum=0.9)
    config.optimizer.update(warmup_steps=0, schedule="linear", final_fraction=0.0)
    config.train.update(steps=2000, batch_size=32, checkpoint_every=200, eval_every=200, eval_tokens=8192)
    config.train.update(keep_checkpoints=100, keep_best=False, checkpoint_minutes=0, final_eval_tokens=65_536)
    if variant == "quick":
        config.model.update(num_layers=1, d_model=32, context_length=32, dropout=0.0)
        config.data.vocab_size = 512
        config.train.update(steps=100, batch_size=16, checkpoint_every=50)
    return config
