"""gptjax on a system that lacks what only Linux has, and whose file manager leaves files about, as macOS does."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from runs import STEPS, finish, metrics, spawn
from small_models import same_weights, stored_model

import gptjax
from gptjax.storage.models import export_model, open_model

NOT_LINUX = """
import ctypes, errno, mmap, os, platform, resource, sys

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))  # macOS's default.
platform.libc_ver = lambda *_: ("", "")
for module, name in ((os, "sched_getaffinity"), (os, "sched_setaffinity"), (os, "sysconf"), (mmap, "MADV_RANDOM")):
    vars(module).pop(name, None)
sys.modules["array_record"] = None


def refuse(event, arguments):
    if event == "ctypes.dlsym" and arguments[1] in ("mallopt", "malloc_trim"):
        raise AttributeError(arguments[1])
    if event in ("open", "os.scandir", "os.listdir") and str(arguments[0]).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", arguments[0])


def hidden(function):
    def call(path, *arguments, **options):
        refuse("open", [path])
        return function(path, *arguments, **options)

    return call


import jax, orbax.checkpoint  # They read /proc once they see that this is Linux.

sys.addaudithook(refuse)
os.stat = hidden(os.stat)

import gptjax.main

gptjax.main.run()
"""


@pytest.mark.slow
def test_every_command_of_a_first_day_runs_without_linux(run_file, unbroken, tmp_path):
    def run(*arguments):
        process = spawn(*arguments, "--json", program=("-c", NOT_LINUX), env={"GPTJAX_CACHE": str(tmp_path / "cache")})
        return json.loads(finish(process)[0])

    assert run("plan", f"--config={run_file}")["fits"]
    assert run(f"--config={run_file}", f"--workdir={tmp_path / 'run'}")["step"] == STEPS
    assert metrics(tmp_path / "run") == metrics(unbroken)
    run("export", f"--model={tmp_path / 'run'}", f"--out={tmp_path / 'export'}", "--quantize=int8")
    assert len(run("sample", f"--model={tmp_path / 'export'}", "--prompt=the", "--max_new_tokens=9")["text"]) == 9


def litter(folder):
    """Finder leaves a .DS_Store in each folder. On a foreign disk, each file also gets a twin for its attributes."""
    for path in [folder, *folder.rglob("*")]:
        (path / ".DS_Store" if path.is_dir() else path.with_name(f"._{path.name}")).write_bytes(b"\0\5\x16\7\0\2\xff")


def test_a_run_resumes_among_finders_files(train, unbroken, tmp_path):
    workdir = shutil.copytree(unbroken, tmp_path / "run")
    litter(workdir)
    assert train(workdir).loss == metrics(unbroken)[-1]["loss"]
    assert same_weights(open_model(workdir), open_model(unbroken))


def test_preparing_continues_among_finders_files(run_file, tmp_path):
    config, out = gptjax.load_config(run_file), tmp_path / "out"
    config.data.source = str(shutil.copy(config.data.source, tmp_path))
    expected = gptjax.prepare(config).fingerprint
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gptjax.data.preparation.parts.PART_CHARS", 1000)
        patch.setattr("gptjax.data.preparation.passages.PASSAGE_CHARS", 1000)
        assert not gptjax.prepare(config, out, (0, 2)).complete
        litter(out)
        assert gptjax.prepare(config, out, (1, 2)).train_tokens == gptjax.prepare(config).train_tokens
    assert gptjax.prepare(config, out).fingerprint == expected


def test_a_folder_that_finder_has_shown_is_still_empty(tmp_path):
    litter(tmp_path)
    export_model(stored_model(), tmp_path)
    assert same_weights(open_model(tmp_path), stored_model())


def test_no_two_files_differ_only_in_case():
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=Path(__file__).parents[1], text=True).split("\0")
    assert len({name.casefold() for name in names}) == len(names)
