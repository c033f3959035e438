"""A plan: its fields, and how it reads."""

import dataclasses
from collections.abc import Callable
from typing import Any

from gptjax.system.console import duration, quantity, size, table

OPTIMAL_TOKENS_A_PARAMETER = 20  # Hoffmann et al., 2022


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """It prints as tables. docs/planning.md explains each field."""

    parameters: int
    tied_parameters: int | None
    untied_parameters: int
    vocab_size: int
    breakdown: dict[str, int]
    weights: list[dict[str, Any]]
    weight_bytes: dict[str, int]
    export_files: dict[str, dict[str, int]]

    flops_per_token: int
    tokens: int
    flops: float
    optimal_tokens: int
    epochs: float | None
    epochs_exact: bool

    hardware: str
    devices: int
    dtype: str
    peak_flops: float
    peak_measured: bool
    mfu: float
    seconds: float
    bfloat16_seconds: float | None
    cost: float | None

    mesh: dict[str, int]
    microbatch_size: int
    remat: str
    memory: dict[str, int]
    memory_per_device: int
    memory_limit: int | None
    decoding_cache_bytes: int
    fits: bool
    advice: str | None
    proposal: dict[str, Any]
    compiled: dict[str, Any] | None

    mfu_range: tuple[float, float] | None = None
    mfu_source: str | None = None
    seconds_range: tuple[float, float] | None = None
    trainable_parameters: int | None = None
    objective_parameters: int = 0
    frozen_model_parameters: int = 0
    lora_parameters: int = 0
    chosen: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return "\n\n".join([_parameters(self), _files(self), _compute(self), _memory(self)])


def _parameters(plan: Plan) -> str:
    rows = []
    for weight in plan.weights:
        shape, layers, count = " x ".join(f"{n:,}" for n in weight["shape"]), weight["layers"], weight["parameters"]
        rows.append((weight["name"], shape, layers or "", count, f"{count / plan.parameters:.1%}"))
    rows.append(("total", "", "", plan.parameters, ""))
    block = sum(weight["parameters"] // weight["layers"] for weight in plan.weights if weight["layers"])
    tied = plan.tied_parameters and f" With a tied head: {plan.tied_parameters:,}; untied: {plan.untied_parameters:,}."
    lines = [
        table(("weight", "shape", "layers", "parameters", "share"), rows),
        f"Each layer has {block:,}.{tied or ''}",
    ]
    if plan.objective_parameters:
        lines.append(f"The objective has {plan.objective_parameters:,} more of its own, which no export holds.")
    if plan.frozen_model_parameters:
        lines.append(f"The objective runs frozen models of {plan.frozen_model_parameters:,} parameters.")
    if plan.lora_parameters:
        lines.append(f"LoRA adds {plan.lora_parameters:,} in its factors, and {plan.trainable_parameters:,} train.")
    elif plan.trainable_parameters and plan.trainable_parameters < plan.parameters + plan.objective_parameters:
        lines.append(f"train.trainable names {plan.trainable_parameters:,}. The others are frozen.")
    return "\n".join(lines)


def _files(plan: Plan) -> str:
    (first, rest), (name, layer), *others = plan.export_files.items()
    layers = f"{name} and {len(others)} more like it" if others else name
    return (
        f"Weights:  {', '.join(f'{size(amount)} in {kind}' for kind, amount in plan.weight_bytes.items())}\n"
        f"Export:   {first}, {size(rest['float32'])} ({size(rest['int8'])} in int8)\n"
        f"          {layers}, {size(layer['float32'])} ({size(layer['int8'])} in int8)"
    )


def _compute(plan: Plan) -> str:
    epochs = "epochs unknown until the data is prepared"
    if plan.epochs is not None:
        epochs = f"{'' if plan.epochs_exact else 'about '}{plan.epochs:,.2f} epochs"
    peak = f"{'the measured' if plan.peak_measured else 'the peak'} {size(plan.peak_flops).replace('B', 'FLOP/s')}"
    shares, times = plan.mfu_range or [plan.mfu], plan.seconds_range or [plan.seconds]

    def span(show: Callable[[float], str], in_the_time_assumed: float) -> str:
        return " to ".join(show(in_the_time_assumed * time / plan.seconds) for time in times)

    lines = [
        f"Tokens:   {quantity(plan.tokens)}, {epochs}",
        f"          {plan.tokens / plan.optimal_tokens:.1%} of the compute-optimal {quantity(plan.optimal_tokens)}"
        f" ({OPTIMAL_TOKENS_A_PARAMETER} a parameter)",
        f"FLOPs:    {plan.flops_per_token:.3g} a token, {plan.flops:.3g} in all",
        f"Time:     {span(duration, plan.seconds)} on {plan.hardware} in {plan.dtype}, "
        f"assuming {' to '.join(f'{share:.0%}' for share in shares)} of {peak}",
    ]
    if plan.mfu_source:
        lines.append(f"          That is what {plan.mfu_source}. Set --mfu from a short run.")
    if plan.bfloat16_seconds and plan.bfloat16_seconds < 0.9 * plan.seconds:
        lines.append(f"          {span(duration, plan.bfloat16_seconds)} with --config.train.dtype=bfloat16")
    if plan.cost is not None:
        lines.append(f"Cost:     {span('{:,.2f}'.format, plan.cost)}")
    return "\n".join(lines)


def _memory(plan: Plan) -> str:
    mesh = ", ".join(f"{name} {count}" for name, count in plan.mesh.items())
    rows = [(use.replace("_", " "), size(amount)) for use, amount in plan.memory.items()]
    lines = [
        f"Layout:   {plan.devices} device{'s' * (plan.devices > 1)} ({mesh}); microbatch {plan.microbatch_size}; "
        f"remat {plan.remat}",
        table(("memory a device", "estimate"), [*rows, ("total", size(plan.memory_per_device))]),
        f"Sampling needs the weights, and a cache of {size(plan.decoding_cache_bytes)} for each full context.",
    ]
    if compiled := plan.compiled:
        what = "the proposal below" if compiled["overrides"] else "this step"
        lines.append(f"The compiler's account of {what}: {compiled['error'] or size(compiled['bytes'])}")
        if compiled["product_flops"] is not None:
            products, attention = (
                f"{compiled[f'{kind}_flops'] / 1e12:,.2f} TFLOP" for kind in ("product", "attention")
            )
            lines += [
                f"  A device's step has {products} of products and {attention} of cuDNN's attention. It moves",
                f"  {size(compiled['bytes_outside_products'])} outside them, and hands "
                f"{size(compiled['bytes_exchanged'])} to other devices. These are counts, not timings.",
            ]
    limit = f" in {size(plan.memory_limit)}" if plan.memory_limit else ", as far as is known"
    if plan.fits:
        return "\n".join([*lines, f"It fits{limit}."])
    close = not plan.compiled and plan.memory_per_device <= (plan.memory_limit or 0)
    return "\n".join([*lines, f"It {'may' if close else 'does'} not fit{limit}. {plan.advice}"])
