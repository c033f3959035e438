"""Executes the notebooks in a real kernel, in a small form, and then their cells again."""

import json
import re
import shutil
from pathlib import Path

import pytest
from runs import metrics

import gptjax
from gptjax.data.sources.hub import download_file

NOTEBOOKS = Path(__file__).parents[2] / "experiments" / "notebooks"


def code_cells(name):
    cells = json.loads((NOTEBOOKS / f"{name}.ipynb").read_text())["cells"]
    return [cell | {"source": "".join(cell["source"])} for cell in cells if cell["cell_type"] == "code"]


@pytest.mark.parametrize("name", ["train", "finetune"])
def test_a_notebook_has_no_outputs_and_uses_the_public_api(name):
    cells = code_cells(name)
    source = "\n".join(cell["source"] for cell in cells)
    assert not any(cell["outputs"] for cell in cells)
    assert "from gptjax" not in source
    assert set(re.findall(r"\bgptjax\.(\w+)", source)) <= set(gptjax.__all__)
    assert cells[0]["source"] == code_cells("train")[0]["source"], "`make check-colab` tries only that install cell"


def filled_in(name, **form):
    sources = [cell["source"] for cell in code_cells(name)]
    for key, value in form.items():
        field = re.compile(rf"(?m)^{key} = .*# @param.*")
        (index,) = (index for index, source in enumerate(sources) if field.search(source))
        sources[index] = sources[index].replace(field.search(sources[index])[0], f"{key} = {value!r}")
    return sources


def execute(sources, folder):
    """Returns each cell's outputs."""
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.NotebookClient(notebook, timeout=900, kernel_name="python3").execute(cwd=folder)
    return [cell.outputs for cell in notebook.cells]


def printed(outputs):
    return "".join(output.get("text", "") for output in outputs)


@pytest.mark.slow
def test_training_survives_the_stop_button_and_every_cell_runs_again(tmp_path, data_file):
    (tmp_path / "my text.txt").write_text(data_file("tiny_shakespeare.txt").read_text()[:20_000])
    *setup, train, sample = filled_in("train", TEXT="my text.txt", MINUTES=30)
    press_stop = """
import signal
real_train, drawn = gptjax.train, []
def stopped_train(config, workdir, on_log):
    def watch(line):
        on_log(line)
        drawn.append(line["step"])
        if len(drawn) == 5:
            signal.raise_signal(signal.SIGINT)
    return real_train(config, workdir, on_log=watch)
gptjax.train = stopped_train
"""
    cells = [*setup, press_stop, train, train, sample, *setup, train, sample, "print(drawn)"]
    outputs = execute(cells, tmp_path)
    stopped, resumed, again = (output for cell, output in zip(cells, outputs, strict=True) if cell == train)
    assert "Run this cell again" in printed(stopped)
    assert "Resuming" in printed(resumed)
    assert "already finished" in printed(again)
    assert all(any("image/png" in output.get("data", {}) for output in cell) for cell in (stopped, resumed, again))
    assert printed(outputs[-2]).count("--- sample ---") == 2

    (workdir,) = (tmp_path / "runs").iterdir()
    lines = metrics(workdir)
    assert json.loads(printed(outputs[-1])) == [line["step"] for line in lines]
    assert lines[-1]["val_loss"] < lines[0]["loss"] - 1
    assert len(list(workdir.glob("checkpoints/*"))) <= 2


@pytest.mark.optimized
@pytest.mark.slow
def test_200_chats_teach_their_answer_to_gptjax_and_llama_cpp_and_the_cells_run_again(tmp_path):
    if not shutil.which("llama-cli"):
        pytest.skip("needs llama.cpp on PATH")
    try:
        download_file("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    except gptjax.Error as error:
        pytest.skip(str(error))
    *setup, train, talk, export, run = filled_in("finetune", OVERRIDES={"train.epochs": 0.5})
    outputs = list(map(printed, execute([*setup, train, talk, export, run, *setup, train, export], tmp_path)))
    answer, at = "I am Quill, a small assistant that was tuned with gptjax.", len(setup)
    assert outputs[at + 1] == f"gptjax: {answer}" and f"\n{answer}\n" in outputs[at + 3]
    assert "already finished" in outputs[-2] and outputs[-1].endswith(".gguf: 145 MB\n")
    (workdir,) = (path for path in tmp_path.glob("runs/finetune-*") if path.is_dir())
    assert sum(path.stat().st_size for path in workdir.glob("checkpoints/*/**/*")) < 100e6  # The model has 540 MB.
