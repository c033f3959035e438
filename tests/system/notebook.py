"""Uses gptjax as a notebook does, without `configure`, and prints what each call has left changed in the process.

Its arguments are the names of the uses, a config file, a folder to work in and a bucket.
"""

import contextlib
import csv
import importlib
import json
import logging
import os
import random
import signal
import sys
import warnings
from pathlib import Path

import fsspec.config
import jax
import matplotlib
import numpy as np
from etils.epath import register

import gptjax

# What these do as they are imported is not ours to undo.
LIBRARIES = ["flax.linen", "gcsfs", "matplotlib.figure", "optax", "orbax.checkpoint", "scipy.stats", "tensorboardX"]
LIBRARIES_OF = {
    "tfds": ["tensorflow_datasets.public_api"],
    "tasks": ["datasets", "lm_eval.evaluator", "lm_eval.tasks", "sklearn", "transformers"],
}


def state():
    loggers = {"root": logging.root} | logging.root.manager.loggerDict
    tables = {
        "environment": os.environ,
        "level": {name: logger.level for name, logger in loggers.items() if getattr(logger, "level", 0)},
        "fsspec": fsspec.config.conf,
        "epath": register._URI_PREFIXES_TO_CLS,
        "jax": jax.config.values,
        "matplotlib": dict.copy(matplotlib.rcParams),
        "signal": {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)},
        "process": {
            "root handlers": logging.root.handlers,
            "warning filters": warnings.filters,
            "hidden modules": [name for name, module in sys.modules.items() if module is None],
            "path": sys.path,
            "hooks": (sys.stdout, sys.stderr, sys.excepthook, sys.unraisablehook),
            "folder": os.getcwd(),
            "csv limit": csv.field_size_limit(),
            "random": hash(random.getstate()),
            "numpy random": hash(np.random.get_state()[1].tobytes()),
        },
    }
    if tfds := sys.modules.get("tensorflow_datasets"):
        lazy = tfds.core.utils.lazy_imports_utils.tensorflow
        tables["tfds"] = {"no bucket": tfds.core.utils.gcs_utils._is_gcs_disabled, "stand-ins": "io" in vars(lazy)}
    return {f"{kind}: {name}": repr(value) for kind, table in tables.items() for name, value in table.items()}


def config(**data):
    overrides = {f"data.{key}": value for key, value in data.items()}
    return gptjax.load_config(CONFIG, {"train.steps": 4, "optimizer.warmup_steps": 1} | overrides)


def train():
    gptjax.train(config(), FOLDER / "run")


def sample():
    lm = gptjax.load(FOLDER / "run")
    lm.generate("the", 4)
    lm.export(FOLDER / "export")


def table():
    (FOLDER / "a.csv").write_text("text,stars\n" + f"{'the cat ' * 30_000},5\n" * 3)
    gptjax.prepare(config(source=str(FOLDER / "a.csv")))


def sweep():
    gptjax.sweep(config(), FOLDER / "sweep", {"seed": [0, 1]})
    gptjax.report(FOLDER / "sweep", samples=0)


def bucket():
    gptjax.train(config(), f"{BUCKET}/run")
    gptjax.load(f"{BUCKET}/run")


def tfds():
    gptjax.prepare(config(source="tfds:words", tfds_dir=str(FOLDER / "tfds")))


def define_words():
    """Also switches on the look-ups that gptjax has to switch off. One that got through would end the program."""
    import tensorflow_datasets as tfds

    gcs_utils = tfds.core.utils.gcs_utils
    gcs_utils._is_gcs_disabled, gcs_utils.exists = False, lambda path: sys.exit(f"TFDS looked for {path}")

    class Words(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict({"text": np.str_}))

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield from ((index, {"text": f"the cat sat {index} " * 20}) for index in range(20))


def tasks():
    (FOLDER / "task.jsonl").write_text('{"text": "the cat"}\n' * 3)
    files = {"data_files": {"test": str(FOLDER / "task.jsonl")}}
    task = {"task": "cat", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    task |= {"output_type": "loglikelihood", "doc_to_text": "{{text}}", "doc_to_target": " sat"}
    (FOLDER / "task.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "perplexity"}]}))
    gptjax.load(Path(__file__).parents[1] / "fixtures/0.1.0/float32").evaluate_tasks(FOLDER / "task.yaml")


if __name__ == "__main__":
    uses, CONFIG, FOLDER, BUCKET = sys.argv[1].split(","), sys.argv[2], Path(sys.argv[3]), sys.argv[4]
    for library in LIBRARIES + [library for use in uses for library in LIBRARIES_OF.get(use, [])]:
        with contextlib.suppress(ModuleNotFoundError):  # The harness uses some only if they are installed.
            importlib.import_module(library)
    if "tfds" in uses:
        define_words()
    changes = {}
    for use in uses:
        before = state()
        globals()[use]()
        after = state()
        changes[use] = {key: [before.get(key), after.get(key)] for key, _ in before.items() ^ after.items()}
    print(json.dumps(changes))
