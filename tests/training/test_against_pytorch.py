"""Logits, gradients and AdamW steps beside transformers' GPT-2, from the same weights and batches."""

import math

import jax
import numpy as np
import pytest

import gptjax
from gptjax.training.step import metrics_and_gradient

pytestmark = [pytest.mark.slow, pytest.mark.optimized]
LAYERS, WIDTH, VOCAB, LENGTH, STEPS, WARMUP, RATE = 3, 48, 101, 40, 20, 5, 3e-3


def in_their_names(params):
    """Written apart from our exporter, so that the two cannot share a mistake."""
    params = jax.tree.map(np.array, params)
    blocks, attention = params["blocks"], params["blocks"]["attention"]
    fused = jax.tree.map(lambda *w: np.concatenate(w, -1), *(attention[name] for name in ("query", "key", "value")))
    parts = {"ln_1": blocks["attention_norm"], "attn.c_attn": fused, "attn.c_proj": attention["out"]}
    parts |= {"ln_2": blocks["mlp_norm"], "mlp.c_fc": blocks["mlp"]["up"], "mlp.c_proj": blocks["mlp"]["down"]}
    named = {"wte.weight": params["token_embedding"], "wpe.weight": params["position_embedding"]}
    named |= {"ln_f.weight": params["final_norm"]["scale"], "ln_f.bias": params["final_norm"]["bias"]}
    for part, weights in parts.items():
        for name, stack in weights.items():
            named |= {f"h.{i}.{part}.{'bias' if name == 'bias' else 'weight'}": w for i, w in enumerate(stack)}
    head = {"lm_head.weight": params["head"]} if "head" in params else {}
    return {f"transformer.{name}": weight for name, weight in named.items()} | head


@pytest.mark.parametrize("tied", [True, False])
def test_twenty_steps(tied):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = gptjax.default_config()
    config.model.update(num_layers=LAYERS, d_model=WIDTH, num_heads=4, context_length=LENGTH, vocab_size=VOCAB)
    config.model.update(qkv_bias=True, tie_embeddings=tied)
    # The key's bias has no true gradient, and a smaller epsilon would let Adam amplify its rounding errors.
    config.optimizer.update(learning_rate=RATE, warmup_steps=WARMUP, clip_norm=0.5, epsilon=1e-6)
    config.train.update(steps=STEPS, batch_size=4, microbatch_size=2, attention_block=16)
    trainer, rng = gptjax.Trainer(config), np.random.default_rng(0)
    params = jax.tree.map(lambda w: w + np.float32(rng.normal(0, 0.1, w.shape)), trainer.initial_state().params)
    state = trainer.initial_state(params)

    shape = {"n_layer": LAYERS, "n_embd": WIDTH, "n_head": 4, "n_positions": LENGTH, "vocab_size": VOCAB}
    theirs = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, tie_word_embeddings=tied)).eval()
    weights, ours = dict(theirs.named_parameters()), in_their_names(state.params)
    assert weights.keys() == ours.keys()
    for name, weight in weights.items():
        weight.data = torch.tensor(ours[name])
    groups = [
        {"params": [w for w in weights.values() if w.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-6)

    for step in range(1, STEPS + 1):
        tokens = rng.integers(VOCAB, size=(4, LENGTH + 1), dtype=np.int32)
        batch = gptjax.Batch(tokens[:, :-1], tokens[:, 1:], np.ones((4, LENGTH), np.float32), None)
        their_logits = theirs(torch.tensor(batch.inputs_BT).long()).logits
        loss = torch.nn.functional.cross_entropy(their_logits.transpose(1, 2), torch.tensor(batch.targets_BT).long())
        optimizer.zero_grad()
        loss.backward()
        if step == 1:
            x, head, _ = trainer.model.forward(state.params, batch.inputs_BT)
            np.testing.assert_allclose(head.logits(x), their_logits.detach(), atol=1e-4)
            _, gradient = metrics_and_gradient(trainer.config, trainer.model, 2, state.params, batch, jax.random.key(0))
            for name, value in in_their_names(gradient).items():
                np.testing.assert_allclose(value, weights[name].grad, rtol=1e-4, atol=1e-6, err_msg=name)

        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
        cosine = 0.1 + 0.45 * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP)))
        for group in optimizer.param_groups:
            group["lr"] = RATE * (step / WARMUP if step < WARMUP else cosine)
        optimizer.step()
        state, metrics = trainer.step(state, trainer.put(batch))
        assert norm > 0.5 or step > 1  # Clipping is at work.
        np.testing.assert_allclose([metrics["loss"], metrics["grad_norm"]], [loss.item(), norm], atol=1e-4)

    for name, value in in_their_names(state.params).items():
        np.testing.assert_allclose(value, weights[name].detach(), atol=1e-4, err_msg=name)
