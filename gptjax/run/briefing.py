"""What a run says before its first step: what it will train, how, and what looks unwise."""

import jax

from gptjax.config import extensions
from gptjax.model import count_parameters
from gptjax.run.preflight import Ready
from gptjax.run.unused import announce_unused
from gptjax.run.warnings import MANY_EPOCHS
from gptjax.storage.run.workdir import Workdir
from gptjax.system.console import note, quantity, warn
from gptjax.training.objective import OWN

FEW_VALIDATION_TOKENS = 4096  # A few documents at most, whose loss may be far from the rest's.


def brief(ready: Ready, workdir: Workdir, step: int) -> None:
    """`step` is that of the run's own checkpoint, or 0."""
    trainer, loader, validation, asked = ready.trainer, ready.loader, ready.validation, ready.asked
    stored = None if ready.fork and not step else ready.stored
    config = trainer.config
    model, train, execution = config.model, config.train, trainer.model.execution
    epochs, device = loader.epochs(train.steps), trainer.devices[0]
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    mesh = ", ".join(f"{name} {size}" for name, size in trainer.mesh.shape.items())
    passes = f" in {trainer.passes} passes" if trainer.passes > 1 else ""
    attention = extensions.chosen("model", model).get("attention", execution.attention)
    final = validation.final_windows
    extent = "the whole split" if final.whole else "the cap of train.final_eval_tokens"
    if final.tokens != validation.windows.tokens:
        extent = f"at the end {final.tokens:,}, {extent}"
    note(
        f"Model:    {trainer.parameters:,} parameters; {model.num_layers} layers, width {model.d_model}, "
        f"context {model.context_length}, vocabulary {model.vocab_size:,}\n"
        f"Training: {train.steps:,} steps of {train.batch_size} x {config.sequence_length} tokens{passes}; "
        f"{quantity(train.steps * config.tokens_per_step)} tokens, {epochs:.2f} epochs\n"
        f"Validation: {validation.windows.tokens:,} targets; {extent}\n"
        f"Devices:  {len(trainer.devices)} x {device.device_kind}{hosts}"
        f"{f' ({mesh})' if len(trainer.devices) > 1 else ''}; {train.dtype}; {attention} attention\n"
        f"Workdir:  {workdir.path}"
    )
    for sentence in (*extensions.notes(config), *loader.notes()):
        note(sentence)
    for sentence in loader.warnings():
        warn(sentence)
    earlier = workdir.read_record().get("val_sets", {}) if step and ready.val_sets else {}
    for name, now in ready.val_sets.items():
        if earlier.get(name, now) != now:
            warn(f"the text of {name} in data.val_sets has changed, so val_loss/{name} does not compare with before.")
    announce_unused(asked, model.vocabulary)
    trained = count_parameters(trainer.blueprint.trained)
    if ready.base:
        base = ready.base.hub_name or ready.base.model
        note(f"LoRA of rank {train.lora_rank} trains {trained:,} parameters. Only those are saved: keep {base}.")
        _doubt_end_token(ready)
    elif trained < count_parameters(trainer.specs):
        note(f"train.trainable names {trained:,} parameters. The others are frozen.")
    if own := count_parameters(trainer.specs.get(OWN, {})):
        note(f"The objective has {own:,} parameters of its own.")
    for name in trainer.blueprint.frozen:
        note(f"The objective also runs {name}, frozen.")
    if trainer.kernel_obstacle:
        note(f"Attention falls back to the {execution.attention} form: {trainer.kernel_obstacle}.")
    if train.dtype == "float32" and train.precision == "fast":
        note("train.precision=fast: TPUs and GPUs round the inputs of float32 products.")
    elif train.dtype == "float32" and device.platform != "cpu":
        # A TPU makes a float32 product of six bfloat16 passes; an A100 or H100 is rated 16 or 15 times slower.
        note(
            f"This is true float32. With train.dtype=bfloat16, matrix products peak about "
            f"{6 if device.platform == 'tpu' else 15} times higher here, and activations take half the memory."
        )
    if config.optimizer.warmup_steps != asked.optimizer.warmup_steps:
        note(
            f"A warmup of {asked.optimizer.warmup_steps:,} steps does not fit inside {train.steps:,}, "
            f"so it takes {config.optimizer.warmup_steps:,}."
        )
    if final.whole and final.tokens < FEW_VALIDATION_TOKENS:
        note(f"So little validation text may be untypical, which makes its loss a rough guide. {final.remedy}")
    if epochs >= MANY_EPOCHS:
        warn(
            f"this run repeats its data {epochs:,.1f} times, and may memorise it. "
            "Watch the validation loss, or give it more text or a shorter run."
        )
    if stored and train.steps > stored.train.steps:
        again = " The rate goes over to it from where it was, in a new warmup." * bool(trainer.schedule.raises)
        note(f"train.steps rises from {stored.train.steps:,} to {train.steps:,}, so the schedule moves with it.{again}")
    if step:
        note(f"Resuming from step {step:,}.")
    elif stored:
        note("The run has no checkpoint, so it starts again from step 1.")


def _doubt_end_token(ready: Ready) -> None:
    """Tokens that were never targets have all but the same row in the head, and no change to the blocks parts them."""
    head = "token_embedding" if ready.trainer.config.model.tie_embeddings else "head"
    base = ready.source and ready.source.tokenizer.conventions
    if (
        ready.corpus.chats
        and base
        and not (base.model or base.chat_template or head in ready.trainer.blueprint.trained)
    ):
        warn(
            "if the base model was trained on one long text, it never learned its end token, and LoRA cannot teach "
            f'it that. Should replies not stop, tune again with --config.train.trainable=\'["blocks.*", "{head}"]\'.'
        )
