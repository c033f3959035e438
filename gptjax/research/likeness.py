"""Whether the figures of some runs can be held against one another, and what to say where they cannot."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

from gptjax.config.data import READING_KEYS
from gptjax.research.results import Run
from gptjax.run.trunk import SCHEDULE

_READING = [f"data.{key}" for key in (*READING_KEYS, "max_val_tokens") if key != "skip_broken"]
_SPLITTING = ("data.source", "data.mixture", "data.val_fraction", "data.max_tokens")


def common_metric(runs: Sequence[Run]) -> str:
    """`val_loss`; with more than one tokenizer, `val_bpb`."""
    return "val_loss" if len({run.data.get("tokenizer") for run in runs if run.starts}) < 2 else "val_bpb"


def caveats(runs: Sequence[Run]) -> list[str]:
    """Every command that sets runs side by side shows these."""
    runs, one_tokenizer = [run for run in runs if run.starts], common_metric(runs) == "val_loss"

    def differ(what: Callable[[Run], Any]) -> bool:
        return len({repr(what(run)) for run in runs}) > 1

    def held_out(run: Run) -> Any:
        if one_tokenizer:
            return run.data.get("validation")
        split = run.settings["data.val_source"] or [run.data.get("bytes"), *map(run.settings.get, _SPLITTING)]
        cut = run.settings["data.max_val_tokens"] and run.data.get("tokenizer")  # Each cuts the text elsewhere.
        return split, cut, [*map(run.settings.get, _READING)]

    def masks(run: Run) -> bool:
        return run.settings["data.document_masks"]

    def cap(run: Run) -> int:
        return min(run.settings["train.final_eval_tokens"], run.data.get("val_tokens", math.inf))

    one_corpus = not differ(lambda run: run.data["fingerprint"])
    capped = differ(cap) and differ(lambda run: run.settings["train.final_eval_tokens"])
    mixtures = {repr(_source_weights(run)) for run in runs if any("val_loss" in line for line in run.metrics)}
    lossy = [] if one_tokenizer else [run.path.name for run in runs if run.lossy]
    problems = {
        "the runs' tokenizers differ, so they are compared in bits per byte only.": not one_tokenizer,
        f"a tokenizer that loses text gives no bits per byte, so these are not compared: {_listed(lossy)}.": lossy,
        "the runs are validated on different text, so their losses do not compare. Give them one data.val_source.": (
            differ(held_out) and not (capped and one_corpus)
        ),
        "the runs are validated on different amounts of text, so their losses do not compare. "
        "Give them one train.final_eval_tokens.": capped,
        "the runs weight their mixtures' validation differently, so their losses do not compare. "
        "Give them one data.val_source.": len(mixtures) > 1,
        "the runs are validated in different windows (train.sequence_length), and a longer one alone lowers a loss. "
        "To compare the models, give gptjax eval one --window.": differ(lambda r: r.settings["train.sequence_length"]),
        "only some runs are validated with data.document_masks, which alone changes a loss. To compare the models, "
        "give gptjax eval --document_masks.": differ(masks) and not one_corpus,
        "only some runs keep their examples whole (data.packing), so they are validated in different windows and "
        "their losses do not compare.": differ(lambda run: run.data.get("packing", "stream")),
        "the runs' objectives differ, so their losses may not compare.": (
            differ(lambda run: run.settings.get("train.objective"))
        ),
    }
    raised = [f"{run.path.name} is no ordinary run of its length. {run.raising}" for run in runs if run.raised]
    return [text for text, found in problems.items() if found] + raised + _of_branches(runs)


def _of_branches(runs: Sequence[Run]) -> list[str]:
    branches = {run.path.name: branch for run in runs if (branch := run.record.get("branch"))}
    began = collections.defaultdict(set)
    for branch in branches.values():
        if not branch.get("name", "").endswith("@auto"):
            began[branch.get("name"), branch["from"]].add(branch.get("fingerprint"))
    found = [
        f"the branches of {name} began from different checkpoints, since the trunk changed between their starts."
        for (name, _), fingerprints in began.items()
        if len(fingerprints) > 1
    ]
    parted = [
        name
        for name, branch in branches.items()
        if branch.get("schedule_differs_at") or branch.get("changed", {}).keys() - set(SCHEDULE)
    ]
    if parted and len({run.tokens for run in runs}) > 1:
        found.append(
            "these branches' trunks had other settings or learning rates than they, so they are no ordinary runs of "
            f"their lengths: {_listed(parted)}."
        )
    return found


def _source_weights(run: Run) -> Any:
    """None if its last validation had one split, or joined its sources' as the first release did."""
    if "val_loss_by_source" not in [line for line in run.metrics if "val_loss" in line][-1]:
        return None
    weights = run.settings["data.weights"]
    return [round(weight / sum(weights), 9) for weight in weights] or run.data.get("train_tokens")


def _listed(names: list[str]) -> str:
    return ", ".join(names[:6]) + f" and {len(names) - 6} more" * (len(names) > 6)
