"""A small student with GPT-2's tokenizer and the modern recipe. Import extension.py first."""

from ml_collections import ConfigDict

import gptjax

VARIANTS = ("full", "quick")
TEACHER = "openai-community/gpt2"


def get_config(variant: str = "full") -> ConfigDict:
    config = gptjax.default_config()
    config.model.update(num_layers=2, d_model=64, num_heads=2, context_length=32)
    config.model.update(norm="rmsnorm", norm_scale=False, embedding_norm=True, qk_norm=True, positions="rope")
    config.model.update(mlp="relu2", mlp_bias=False, attention_out_bias=False, zero_init=True, tie_embeddings=True)
    config.data.update(tokenizer=TEACHER, max_val_tokens=16_384)
    config.optimizer.update(name="muon", learning_rate=1e-2, muon_momentum=0.9)
    config.optimizer.update(warmup_steps=0, schedule="linear", final_fraction=0.0)
    config.train.update(objective="distillation", teacher=TEACHER, sample_tokens=0)
    config.train.update(steps=300, batch_size=8, eval_every=100, eval_tokens=4096, keep_best=False)
    if variant == "quick":
        config.model.update(num_layers=1, d_model=16, num_heads=1, context_length=16)
        config.data.max_val_tokens = 256
        config.train.update(steps=4, batch_size=2, eval_every=0, eval_tokens=256)
    return config
