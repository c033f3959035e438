"""GPT-2 small's size with the modern recipe: 162,129,408 parameters, in bfloat16.

The blocks are nanochat's, so the model exports to transformers. The batch and the schedule are in the range that
modded-nanogpt uses on this data. They have not been tuned here at this size.
"""

from ml_collections import ConfigDict

import gptjax

VARIANTS = ("full", "trial")


def get_config(variant: str = "full") -> ConfigDict:
    config = gptjax.default_config()
    config.model.update(num_layers=12, d_model=768, num_heads=6, context_length=1024, vocab_size=50_257)
    config.model.update(norm="rmsnorm", norm_scale=False, embedding_norm=True, qk_norm=True, positions="rope")
    config.model.update(mlp="relu2", mlp_bias=False, attention_out_bias=False, zero_init=True, logit_cap=15.0)
    config.optimizer.update(name="muon", learning_rate=3e-3, weight_decay=0.02)
    config.optimizer.update(warmup_steps=0, schedule="wsd", final_fraction=0.0)

    if variant == "full":  # A quarter of `gpt2`'s tokens, and the same validation tokens.
        config.data.update(source="fineweb_gpt2", tokenizer="openai-community/gpt2")
        config.data.update(fit_to_run=True, max_val_tokens=10_485_760)
        config.train.update(steps=4890, batch_size=512, dtype="bfloat16", eval_tokens=10_485_760)
    else:  # The same model on the standard library. It downloads nothing, and CPUs are faster in float32.
        config.data.update(tokenizer="bpe", vocab_size=50_257)
        config.optimizer.update(learning_rate=1e-3)
        config.train.update(steps=50, batch_size=2, log_every=5, eval_every=25, checkpoint_every=25)
        config.train.update(eval_tokens=4096, final_eval_tokens=32_768)
        config.train.update(sample_prompts=("def ", "class "), sample_tokens=64)
    return config
