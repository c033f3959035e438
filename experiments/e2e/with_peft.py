"""The peer: peft on PyTorch, with a LoRA run's settings, examples and learning rates, and transformers' `generate`."""

from typing import Any

import numpy as np
import peft
import torch
import transformers

import gptjax
from gptjax.data import TrainLoader

IGNORED = -100


def tune(config: Any, rates: list[float]) -> tuple[Any, list[float]]:
    """The model, and each step's loss."""
    train, adam = config.train, config.optimizer
    torch.manual_seed(config.seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(train.init_from, dtype=torch.float32)
    matrices = {"target_modules": "all-linear", "fan_in_fan_out": model.config.model_type == "gpt2"}
    lora = peft.LoraConfig(r=train.lora_rank, lora_alpha=train.lora_alpha, **matrices)
    model = peft.get_peft_model(model, lora).eval()  # Which leaves GPT-2's dropout off, as it is in the run.
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 0, (adam.beta1, adam.beta2), adam.epsilon, adam.weight_decay)
    shape = {"context_length": train.sequence_length, "batch_size": train.batch_size}
    loader, losses = TrainLoader(gptjax.prepare(config), **shape, seed=config.seed), []
    for step, rate in enumerate(rates, 1):
        inputs_NT, targets_NT = unpacked(loader.batch(step))
        logits_NTV = model(inputs_NT, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits_NTV.flatten(0, 1), targets_NT.flatten(), ignore_index=IGNORED)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, adam.clip_norm or np.inf)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses


def unpacked(batch: gptjax.Batch) -> tuple[Any, Any]:
    """A row for each example, padded on the right."""
    targets_BT = np.where(batch.weights_BT > 0, batch.targets_BT, IGNORED)
    places = [(row, each == number) for row, each in enumerate(batch.segments_BT) for number in range(each.max() + 1)]
    return tuple(
        torch.nn.utils.rnn.pad_sequence([torch.tensor(x_BT[place]).long() for place in places], True, padding)
        for x_BT, padding in ((batch.inputs_BT, 0), (targets_BT, IGNORED))
    )


def answers(model: Any, name: str, prompts: list[str], longest: int, batch_size: int) -> list[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token, model, found = tokenizer.eos_token, model.merge_and_unload(), []
    for first in range(0, len(prompts), batch_size):
        inputs = tokenizer(prompts[first : first + batch_size], return_tensors="pt", padding=True)
        ids_BT = model.generate(**inputs, max_new_tokens=longest, do_sample=False, pad_token_id=tokenizer.pad_token_id)
        found += tokenizer.batch_decode(ids_BT[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return found
