"""Real models from the Hugging Face Hub, and the studies that need one."""

import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest


def require_hub(name):
    try:
        return huggingface_hub.hf_hub_download(name, "model.safetensors")
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"needs {name} from the Hugging Face Hub: {error}")


def run_study_of_gpt2(name, workdir, data_file):
    """Its quick version, which must print a table and draw a plot."""
    for file in ("wikitext2_valid.txt", "wikitext2_test.txt"):
        data_file(file)
    require_hub("openai-community/gpt2")
    command = [sys.executable, "-m", f"experiments.{name}", "--quick", f"--workdir={workdir}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| --- |" in done.stdout and (workdir / "plot.png").read_bytes().startswith(b"\x89PNG")
