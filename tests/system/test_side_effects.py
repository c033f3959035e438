"""Outside `gptjax.configure`, a call leaves the process as it found it."""

import json
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gptjax.system import scopes


@pytest.fixture
def notebook(run_file, tmp_path, bucket):
    """Returns what each use has changed, and the stderr of them all."""

    def run(*uses):
        env = {name: value for name, value in os.environ.items() if not re.match("JAX_.*CACHE", name)}
        env |= {"GPTJAX_CACHE": str(tmp_path / "cache"), "HF_HOME": str(tmp_path / "hf")}
        env |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        command = [sys.executable, Path(__file__).with_name("notebook.py"), ",".join(uses), run_file, tmp_path, bucket]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr

    return run


@pytest.mark.slow
def test_training_sampling_sweeping_and_buckets_change_nothing_and_log_nothing(notebook, tmp_path):
    uses = "train", "sample", "table", "sweep", "bucket"
    changes, stderr = notebook(*uses)
    assert changes == {use: {} for use in uses}
    assert not re.search(r"INFO|WARNING|ERROR|\wWarning|Traceback|absl|orbax", stderr), stderr
    # Only the sweep stored programs, and its two runs shared one step.
    assert len(list((tmp_path / "cache" / "compiled").glob("*train_step*"))) == 1


@pytest.mark.slow
def test_building_a_tensorflow_dataset_changes_nothing(notebook):
    changes, _ = notebook("tfds")
    assert changes["tfds"].keys() <= {"process: random"}  # TFDS draws a temporary folder's name, and seeds nothing.


@pytest.mark.slow
def test_the_harness_changes_nothing(notebook):
    pytest.importorskip("lm_eval")
    assert notebook("tasks")[0] == {"tasks": {}}


def test_a_shared_change_lasts_until_the_last_block_ends():
    @scopes.shared
    def muted():
        with scopes.muted_logger(__name__):
            yield

    first, second, logger = muted(), muted(), logging.getLogger(__name__)
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert logger.level == logging.CRITICAL
    second.__exit__(None, None, None)
    assert logger.level == logging.NOTSET


def test_entries_come_back_after_a_failure():
    table = {"old": 1, "other": 2}
    with pytest.raises(ZeroDivisionError), scopes.entries(table, {"old": 0, "new": 3}):
        table["new"] / table["old"]
    assert table == {"old": 1, "other": 2}
