"""Prints docs/config.md from the settings' own docstrings."""

import ast
import dataclasses
import inspect
import itertools

from gptjax.config import Config, limits
from gptjax.config.auto import CHOOSABLE, SIZED

INTRODUCTION = f"""# Settings

Set any of these in a config file, or with `--config.KEY=VALUE`. On the command line, `none` unsets a key, and a list is
JSON. `python experiments/config_reference.py > docs/config.md` writes this page from the source.

{", ".join(f"`{key}`" for key in CHOOSABLE)}
may be `auto`, to be [chosen from the model and the data](tuning.md#what-finetune-chooses).
With `train.minutes`, {", ".join(f"`{key}`" for key in SIZED)}
may be `auto`, to be [chosen for the time](dial.md).

## Limits

A number outside its range is refused; a round bracket leaves that end out. Further limits:

| what | at most |
| --- | --- |
| entries in a list | {limits.LONGEST_LIST:,} |
| tokens a step: `train.batch_size` times the sequence's length | {limits.MOST_TOKENS_A_STEP:,} |
| attention's width: `model.num_heads` times `model.head_dim` | {limits.WIDEST:,} |
| blocks: the sequence's length over `train.attention_block` | {limits.MOST_BLOCKS_A_SEQUENCE:,} |

## Settings without effect

Some keys rest on others: `optimizer.muon_rms` needs Muon, `model.rope_theta` rotary positions, and `train.z_loss` an
objective that uses it. `train` and `plan` warn of an override that has no effect, and note a config file's `model` or
`optimizer` key that has none. A sweep is refused if runs differ only in a key of the model or its training that none
of them uses.

With `train.init_from`, the trained model replaces the config file's, and a note names the keys. The file keeps its
dropout, and any block or window; its context becomes the sequence's length, if it is shorter. An override, which is a
flag, a sweep's value or an entry of `load_config`'s `overrides`, is applied or refused where it differs from the model:

| what happens | to an override of |
| --- | --- |
| applied | `model.dropout`, `sliding_window`, `window_pattern`, each `rope_` key, `norm_eps`, `logit_cap` |
| a shorter one keeps the first positions; a longer one needs rotary positions | `model.context_length` |
| applied if the weights keep their names and shapes | `model.block`, `attention`, `mlp`, and an extension's keys |
| refused | any other `model` key, and `data.tokenizer` |

## seed
"""


def table(section, prefix):
    yield "| key | default | range | meaning |\n| --- | --- | --- | --- |"
    for field, text in itertools.pairwise(ast.parse(inspect.getsource(section)).body[0].body):
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
            default = getattr(section, field.target.id)
            shown = "unset" if default in (None, ()) else f"`{default}`"
            key = prefix + field.target.id
            yield f"| `{key}` | {shown} | {limits.RANGES.get(key, '')} | {text.value.value} |"


def page():
    parts = [INTRODUCTION, *table(Config, "")]
    for field in dataclasses.fields(Config):
        if dataclasses.is_dataclass(field.type):
            parts += [f"\n## {field.name}\n", *table(field.type, f"{field.name}.")]
    return "\n".join(parts)


if __name__ == "__main__":
    print(page())
