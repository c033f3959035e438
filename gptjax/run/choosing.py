"""Turns `train.epochs`, and the settings that are `auto`, into numbers, once the model and the data are known."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gptjax.config import Config, DataConfig, extensions, flatten, resolve
from gptjax.config.auto import unsized
from gptjax.data import Corpus, Tokenizer, TrainLoader, prepare
from gptjax.data.examples import Examples
from gptjax.system import console
from gptjax.system.errors import Error, require
from gptjax.training.trainable import lora_rank

LONGEST_TEXT = 1024  # The window for text that is not whole examples.
LARGEST_BATCH = 128
EPOCHS, FEWEST_STEPS, MOST_EPOCHS = 3, 50, 10
NARROW = 512  # Below this width a model learns more slowly, and its steps cost little.
ONE_EPOCH_TOKENS = 20e6  # From here on, a second pass is worth less than it costs.
RATE_TIMES_WIDTH, LORA_RATE = 0.08, 10  # 1e-4 for GPT-2 and 2e-5 at a width of 4,096; LoRA takes ten times that.
_UNITS = ("minutes", "epochs")  # Of a run's length, beside steps.


def open_keys(config: Config) -> list[str]:
    """Those that are yet to be chosen."""
    return list(dict.fromkeys([*config.automatic, *["train.steps"] * bool(_epochs(config) or minutes_of(config))]))


def require_choosable(config: Config) -> None:
    """What can be refused before the data is prepared."""
    keys, data = open_keys(config), config.data
    require(
        "train.steps" not in keys or not data.fit_to_run or data.max_tokens,
        "The run takes its length from the data, and data.fit_to_run the data's from the run. Set that to false.",
    )
    if unsized(config.automatic):
        require(
            not config.train.init_from,
            "The model in train.init_from has its size already. To tune it, give --config=finetune.",
        )
    elif "optimizer.learning_rate" in keys:
        require(
            config.train.init_from,
            "optimizer.learning_rate=auto is for tuning. Name a model, as in "
            "--config.train.init_from=HuggingFaceTB/SmolLM2-135M-Instruct.",
        )
        require(
            data.mixture or data.source != DataConfig.source or "data.source" in config.overridden,
            "There is no data to tune on. Name it, as in --config.data.source=chats.jsonl.",
        )


def chosen(config: Config, corpus: Corpus, devices: int = 1) -> Config:
    """`config` has the shape of its model, and is not yet resolved."""
    if not (keys := open_keys(config)):
        return config
    require(
        not minutes_of(config),
        "train.minutes is for one run at a time. Give the numbers that `gptjax plan --minutes` prints instead.",
    )
    length = _window(corpus, config.model.context_length) if "train.sequence_length" in keys else config.sequence_length
    rows = 1 / TrainLoader(corpus, context_length=length, batch_size=1, seed=0).epochs(1)
    batch, steps = config.train.batch_size, config.train.steps
    if "train.batch_size" in keys:  # So that the steps and the batch both grow with the data.
        batch = min(2 ** max(0, round(math.log2(rows**0.5 / 2))), LARGEST_BATCH)
        batch += -batch % devices
    if "train.steps" in keys:
        usual = np.clip(ONE_EPOCH_TOKENS / (rows * length), 1, EPOCHS)
        fewest = FEWEST_STEPS * max(1, NARROW / config.model.d_model)
        epochs = _epochs(config) or np.clip(fewest * batch / rows, usual, MOST_EPOCHS)
        steps = _steps(epochs, batch / rows)
    rate = RATE_TIMES_WIDTH / config.model.d_model * (LORA_RATE if lora_rank(config) else 1)
    values = {
        "train.sequence_length": length,
        "train.batch_size": batch,
        "train.steps": steps,
        "train.eval_every": min(math.ceil(steps / 5), 250),
        "optimizer.learning_rate": float(f"{rate:.2g}"),
        "optimizer.warmup_steps": min(steps // 10, 100),
    }
    values = {key: value for key, value in values.items() if key in keys}
    console.note(f"Chosen for this model and data: {', '.join(f'{key}={value}' for key, value in values.items())}.")
    return with_values(config, values)


def with_numbers(config: Config, tokenizer: Tokenizer | None, devices: int) -> Config:
    """For a tool that needs the data for nothing else, and prepares it only if something is to be chosen."""
    if not open_keys(config):
        return config
    require_choosable(config)
    resolve(config)  # For its refusals, before the data is prepared.
    return chosen(config, prepare(config.data, tokenizer=tokenizer), devices)


def as_chosen(config: Config, stored: Config, its_epochs: float | None) -> Config:
    """With the numbers of a run that it goes on from, on any devices. More `train.epochs` make that run longer."""
    values = {key: flatten(stored)[key] for key in open_keys(config)}
    if (epochs := _epochs(config)) and its_epochs:
        values["train.steps"] = _steps(epochs, its_epochs / stored.train.steps)
    return with_values(config, values)


def minutes_of(config: Config) -> float | None:
    return _length(config, "minutes")


def _epochs(config: Config) -> float | None:
    return _length(config, "epochs")


def _length(config: Config, unit: str) -> float | None:
    """The run's length, if it is given in that unit. A flag wins over a file, and the file's steps come last."""
    stated = [name for name in _UNITS if extensions.setting(config.train, name)]
    flags = [name for name in (*stated, "steps") if f"train.{name}" in {*config.overridden} - {*config.automatic}]
    given = flags or stated
    if len(given) > 1:
        raise Error(f"train.{given[0]} takes the place of train.{given[1]}. Leave one of them out.")
    return extensions.setting(config.train, unit) if given == [unit] else None


def _steps(epochs: float, epochs_a_step: float) -> int:
    return max(1, math.ceil(epochs / epochs_a_step - 1e-6))


def _window(corpus: Corpus, context: int) -> int:
    """It holds every example, but for a few that are far longer than the rest and would leave too few rows."""
    splits = (*corpus.sources, *corpus.validations)
    lengths = np.concatenate([split.lengths for split in splits if isinstance(split, Examples)] + [np.ones(1, int)])
    longest = int(lengths[lengths <= 2 * np.percentile(abs(lengths), 99)].max())
    if streams := [len(split) - 1 for split in splits if len(split) > 1 and not isinstance(split, Examples)]:
        return min(max(longest, min(LONGEST_TEXT, 2 ** int(math.log2(min(streams))))), context)
    return min(longest + -longest % 32, context)


def with_values(config: Config, values: dict[str, Any]) -> Config:
    """`values` are by dotted key, and have the steps, which take the place of any other length."""
    values = values | {f"train.{unit}": None for unit in _UNITS if extensions.setting(config.train, unit)}
    for home in {key.partition(".")[0] for key in values}:
        own = {key.partition(".")[2]: value for key, value in values.items() if key.startswith(f"{home}.")}
        config = replace(config, **{home: replace(getattr(config, home), **own)})
    return replace(config, automatic=tuple(key for key in config.automatic if key not in values))
