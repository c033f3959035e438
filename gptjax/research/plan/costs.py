"""What a config will cost: parameters, bytes, FLOPs, time and memory, with no weight allocated."""

import contextlib
import math
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import jax

from gptjax import data
from gptjax.config import Config, MeshConfig, extensions
from gptjax.data.preparation.size import training_tokens
from gptjax.model import Params, WeightSpec, build_model, count_parameters
from gptjax.model.weights import head_spec
from gptjax.ops import sharding
from gptjax.research.plan import compute, counts
from gptjax.research.plan.plan import OPTIMAL_TOKENS_A_PARAMETER, Plan
from gptjax.run.blueprint import Blueprint
from gptjax.run.layout import Devices, Layouts
from gptjax.run.machine import ASSUMED_MFU, Machine
from gptjax.run.memory import compiled_memory
from gptjax.storage.export.native import part_file
from gptjax.storage.stored import QUANTIZERS, part_specs
from gptjax.system import console
from gptjax.system.errors import require
from gptjax.system.gpu_compiler import gpu_devices
from gptjax.system.hardware import tpu_devices
from gptjax.training.objective import OWN
from gptjax.training.trainable import LORA

ABSURD_EXCESS = 100  # Tracing a step that needs so many times the memory can take hours.
# The shares of peak FLOP/s that others report. gptjax's own is unmeasured.
REPORTED_MFU = {
    "tpu": ((0.15, 0.52), "JAX ports of GPT-2 reach on v6e, from untuned to the best"),
    "gpu": ((0.30, 0.40), "compiled PyTorch and llm.c reach with GPT-2 on an H100"),
}


def make_plan(
    config: Config,
    machine: Machine,
    compile: bool = False,
    price: float | None = None,
    step_seconds: float | None = None,
) -> Plan:
    """`config` is resolved. `price` is that of an hour of the machine, and `step_seconds` a step's time, if known."""
    require(price is None or 0 <= price <= 1e12, f"--price={price} should be from 0 to 1e12.")
    hardware, chip, mfu = machine.hardware, machine.chip, machine.mfu
    if hardware and chip:
        example = SimpleNamespace(platform=chip.platform, compute_capability="8.0")
        devices = Devices(example, machine.devices, chip.memory)
    else:
        devices = Devices.of(jax.devices())
    target = None
    if compile:
        target = {"tpu": tpu_devices, "gpu": gpu_devices}[machine.platform](hardware) if hardware else jax.devices()

    config = replace(config, model=replace(config.model, vocab_size=vocab_size(config)))
    model, train = config.model, config.train
    for note in extensions.notes(config):
        console.note(note)
    blueprint = Blueprint(config)
    specs, layouts = blueprint.model.specs(), Layouts(blueprint, devices)
    layouts.require_room_for_batches()
    layout, fits = layouts.chosen, layouts.fits(layouts.chosen)
    better = None if fits else layouts.cheapest_fit()
    compiled = None
    if target:  # What does not fit by a wide margin is not worth the compiler's time; the proposal is.
        hopeless = better and layout.total > 1.5 * (layouts.limit or 0)
        require(
            better or not layouts.limit or layout.total < ABSURD_EXCESS * layouts.limit,
            f"There is nothing to compile: a device would need about {console.size(layout.total)} and has "
            f"{console.size(layouts.limit or 0)}. Give more --hardware, or leave out --compile.",
        )
        compiled = _compile(config, better if hopeless else layout, target, layouts.limit)
        compiled["overrides"] = layouts.changes(better) if better and hopeless else {}
        fits = compiled["fits"] and not hopeless

    tokens, per_token = train.steps * config.tokens_per_step, blueprint.flops_per_token
    on_cpu = devices.example.platform == "cpu"
    peak = machine.peak(train.dtype, train.precision)
    if step_seconds:
        mfu = per_token * config.tokens_per_step / step_seconds / peak
    elif mfu is None and on_cpu:
        mfu = per_token * config.tokens_per_step / compute.cpu_step_work(blueprint, (better or layout).remat)
    at_peak = per_token * tokens / peak
    seconds = at_peak / (mfu or ASSUMED_MFU)
    shares, source = (None, None) if mfu else REPORTED_MFU.get(devices.example.platform, (None, None))

    (epochs, exact), parameters, parts = _epochs(config), count_parameters(specs), _parts(specs)
    table = head_spec(specs).size
    untied = parameters + table * model.tie_embeddings
    cache = jax.eval_shape(lambda: build_model(model).empty_caches(1, model.context_length))
    return Plan(
        parameters=parameters,
        tied_parameters=untied - table if head_spec(specs).axes == specs["token_embedding"].axes else None,
        untied_parameters=untied,
        vocab_size=model.vocabulary,
        breakdown={name: count_parameters(part) for name, part in parts.items()},
        weights=[weight for name, part in parts.items() for weight in _weights(name, part)],
        weight_bytes={kind: _bytes(specs, kind) for kind in ("float32", "bfloat16", "int8")},
        export_files=_export_files(config),
        flops_per_token=per_token,
        tokens=tokens,
        flops=float(per_token * tokens),
        optimal_tokens=OPTIMAL_TOKENS_A_PARAMETER * parameters,
        epochs=epochs,
        epochs_exact=exact,
        hardware=hardware or f"this machine's {devices.example.device_kind}",
        devices=devices.count,
        dtype=train.dtype,
        peak_flops=peak,
        peak_measured=not chip,
        mfu=mfu or ASSUMED_MFU,
        seconds=seconds,
        bfloat16_seconds=seconds * peak / (chip.bfloat16 * devices.count) if chip else None,
        cost=None if price is None else price * seconds / 3600,
        mesh=dict(zip(sharding.MESH_AXES, layout.mesh, strict=True)),
        microbatch_size=layout.microbatch_size,
        remat=layout.remat,
        memory=layout.memory,
        memory_per_device=layout.total,
        memory_limit=layouts.limit,
        decoding_cache_bytes=sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache)),
        fits=fits,
        advice=None if fits else layouts.advice(),
        proposal=layouts.changes(better) if better and not fits else {},
        compiled=compiled,
        trainable_parameters=count_parameters(blueprint.trained),
        objective_parameters=count_parameters(blueprint.specs.get(OWN, {})),
        lora_parameters=count_parameters(blueprint.specs.get(LORA, {})),
        frozen_model_parameters=sum(map(count_parameters, blueprint.frozen_specs)),
        mfu_range=shares,
        mfu_source=source,
        seconds_range=shares and (at_peak / shares[1], at_peak / shares[0]),
    )


def _epochs(config: Config) -> tuple[float | None, bool]:
    """And whether they are exact. Whole examples leave padding, and may not all fit, so there the loader counts."""
    settings, train = config.data, config.train
    if not (size := training_tokens(settings)):
        return None, False
    corpora = [data.open_corpus(source, settings) for source in settings.mixture or [settings.source] if size.exact]
    if not any(corpus.packing == "whole" for corpus in corpora):
        return train.steps * config.tokens_per_step / size.tokens, size.exact
    corpus = corpora[0]
    if len(corpora) > 1:
        weights = settings.weights or [len(split) for each in corpora for split in each.sources]
        corpus = replace(
            corpus,
            sources=tuple(split for each in corpora for split in each.sources),
            validations=tuple(split for each in corpora for split in each.validations),
            weights=tuple(weight / sum(weights) for weight in weights),
        )
    loader = data.TrainLoader(corpus, context_length=config.sequence_length, batch_size=train.batch_size, seed=0)
    return loader.epochs(train.steps), True


def vocab_size(config: Config) -> int:
    """It prepares the data only where nothing else can tell: for `char` and `word`."""
    stated, settings = config.model.vocab_size, config.data
    trains_pieces = settings.tokenizer in ("bpe", "unigram") and not config.train.init_from
    if stated and trains_pieces and settings.vocab_size != stated:
        console.warn(f"this plans for model.vocab_size={stated}, but training would take data.vocab_size.")
    if stated:
        return stated
    if prepared := next(filter(data.is_prepared, settings.mixture or [settings.source]), None):
        return data.open_corpus(prepared).vocab_size
    if settings.tokenizer in ("char", "word"):
        return data.prepare(settings).vocab_size
    tokenizer = data.existing_tokenizer(settings)
    return tokenizer.vocab_size if tokenizer else settings.vocab_size


def _parts(specs: Params) -> Params:
    """In the order in which a token meets them."""
    embeddings = "token_embedding", "position_embedding", "ngrams"
    order = *embeddings, "attention_norm", "attention", "mlp_norm", "mlp", "hidden"
    rest = {name: part for name, part in specs.items() if name != "blocks"}
    parts = {f"blocks.{name}" if name in rest else name: part for name, part in specs["blocks"].items()} | rest
    return dict(sorted(parts.items(), key=lambda item: [*order, item[0]].index(item[0])))


def _weights(part: str, specs: Params | WeightSpec) -> list[dict[str, Any]]:
    rows = []
    for path, spec in jax.tree.leaves_with_path({part: specs}):
        layers, *shape = spec.shape if spec.axes[:1] == ("layers",) else (None, *spec.shape)
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        rows.append({"name": name, "shape": shape, "layers": layers, "parameters": spec.size})
    return rows


def _bytes(specs: Params, kind: str) -> int:
    def of(spec: WeightSpec) -> int:
        if kind != "int8" or spec.role not in QUANTIZERS:
            return spec.size * (2 if kind == "bfloat16" else 4)
        # A float32 scale for each output; a table also has a scale and a centre for each column.
        scales = (
            spec.size // spec.shape[-2]
            if spec.role == "matrix"
            else (spec.shape[-2] + 2 * spec.shape[-1]) * math.prod(spec.shape[:-2])
        )
        return spec.size + 4 * scales

    return sum(map(of, jax.tree.leaves(specs)))


def _export_files(config: Config) -> dict[str, dict[str, int]]:
    rest, layer = (
        {kind: _bytes(part_specs(config.model, block), kind) for kind in ("float32", "int8")} for block in (False, True)
    )
    return {part_file(None): rest} | {part_file(number): layer for number in range(config.model.num_layers)}


def _compile(config: Config, layout: Any, devices: list[Any], limit: int | None) -> dict[str, Any]:
    from gptjax.run.trainer import Trainer

    train = replace(config.train, microbatch_size=layout.microbatch_size, remat=layout.remat)
    trainer = Trainer(replace(config, train=train, mesh=MeshConfig(*layout.mesh)), devices, config.data.document_masks)
    uncounted = dict.fromkeys(counts.totals([]))
    try:
        total = compiled_memory(trainer.step)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return {"bytes": None, "fits": False, "error": str(error).split("\n")[0]} | uncounted
    found = {"bytes": total, "fits": limit is None or total <= limit, "error": None} | uncounted
    if devices[0].platform == "gpu":
        with contextlib.suppress(counts.UnknownTrips):  # An extension may have such a loop.
            found |= counts.totals(counts.kernels(trainer.step.as_text() or ""))
    return found
