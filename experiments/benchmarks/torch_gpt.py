"""The baseline: a classic GPT in PyTorch, with the speed-ups that its users apply.

Those are a fused QKV projection, flash attention, fused AdamW, and on a GPU a vocabulary padded to a multiple of 128.
"""

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, c):
        super().__init__()
        D, self.heads = c.d_model, c.num_heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(D, bias=c.norm_bias), nn.LayerNorm(D, bias=c.norm_bias)
        self.qkv, self.out = nn.Linear(D, 3 * D, c.qkv_bias), nn.Linear(D, D, c.attention_out_bias)
        self.up, self.down = nn.Linear(D, 4 * D, c.mlp_bias), nn.Linear(4 * D, D, c.mlp_bias)
        for layer in (self.qkv, self.up, self.out, self.down):
            nn.init.normal_(layer.weight, std=0.02 / ((2 * c.num_layers) ** 0.5 if layer.out_features == D else 1))

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (self.heads, -1)) for part in self.qkv(self.attention_norm(x)).chunk(3, -1))
        y = functional.scaled_dot_product_attention(*(part.transpose(1, 2) for part in (q, k, v)), is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        # The exact GELU is PyTorch's faster one on a CPU.
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh" if x.is_cuda else "none"))


class GPT(nn.Module):
    """`c` is the `model` section of a gptjax config."""

    def __init__(self, c, vocab_multiple=1):
        super().__init__()
        V = c.vocab_size + -c.vocab_size % vocab_multiple
        self.tokens, self.positions = nn.Embedding(V, c.d_model), nn.Embedding(c.context_length, c.d_model)
        self.blocks = nn.Sequential(*(Block(c) for _ in range(c.num_layers)))
        self.norm, self.head = nn.LayerNorm(c.d_model, bias=c.norm_bias), nn.Linear(c.d_model, V, c.head_bias)
        for table in (self.tokens, self.positions, self.head):
            nn.init.normal_(table.weight, std=0.02)
        if c.tie_embeddings:
            self.head.weight = self.tokens.weight

    def forward(self, inputs, targets):
        x = self.blocks(self.tokens(inputs) + self.positions.weight[: inputs.shape[1]])
        return functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())


def adamw(model, learning_rate, beta2):
    groups = [
        {"params": [w for w in model.parameters() if w.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    return torch.optim.AdamW(groups, lr=learning_rate, betas=(0.9, beta2), fused=True)


def take_step(model, optimizer, microbatches, bfloat16=False):
    """Returns the last microbatch's loss, without waiting for it."""
    for tokens in microbatches:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=bfloat16):
            loss = model(tokens[:, :-1], tokens[:, 1:])
        (loss / len(microbatches)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
