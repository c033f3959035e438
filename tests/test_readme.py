"""Runs the README's `sh` blocks, in order, in one shell, in a copy of the checkout.

Training and sweeps are cut short, and texts that the commands name are made up. A block on the line after a comment
such as `<!-- needs: a TPU pod -->` is not run. The flags and config keys of every block are checked. A
`python` block that begins with a file's name is saved as that file.
"""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import gptjax
from gptjax import main
from gptjax.config import extensions
from gptjax.data.sources.named import NAMED_DATASETS

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?ms)^(<!-- needs: [^\n]*-->\s*)?^```sh\n(.*?)^```")
# A function comes before PATH, so these hold once the README has activated its environment.
PROLOGUE = r"""
set -exo pipefail
shortened() {
    local program=$1 first=0
    shift
    if [[ "$*" =~ branch_from=[^\ ]*@([0-9]+) ]]; then first=${BASH_REMATCH[1]}; fi
    case "$1" in
        --help | --version) ;;
        train | --*) set -- "$@" --config.train.stop_after=$((first + 1)) ;;
        sweep) set -- "$@" --config.train.steps=4 ;;
    esac
    command $program "$@"
}
gptjax() { JAX_DISABLE_MOST_OPTIMIZATIONS=1 shortened gptjax "$@"; }  # These take a few small steps.
python() { if [ "$1 $2" = "-m gptjax.main" ]; then shortened "python $1 $2" "${@:3}"; else command python "$@"; fi; }
"""


def blocks():
    return BLOCK.findall((ROOT / "README.md").read_text())


def save_files(folder):
    for code, name in re.findall(r"(?ms)^```python\n(# (\w+\.py)\n.*?)^```", (ROOT / "README.md").read_text()):
        (folder / name).write_text(code)


def commands(script):
    """The arguments of each call to gptjax."""
    for line in script.replace("\\\n", " ").splitlines():
        if call := re.search(r"(?:^|[|;&] *|\.venv/bin/)(?:gptjax|python -m gptjax\.main) ([^>|]*)", line):
            yield shlex.split(call[1], comments=True)


def test_the_readmes_flags_and_keys_exist(monkeypatch, tmp_path):
    save_files(tmp_path)
    monkeypatch.chdir(ROOT)
    calls = [call for _, script in blocks() for call in commands(script) if "--help" not in call]
    assert calls
    for args in map(main.parse, calls):
        for name in args.imports:
            extensions.import_file(tmp_path / name)
        if getattr(args, "config", None) and not any(f"> {args.config}" in script for _, script in blocks()):
            gptjax.load_config(args.config, args.overrides)


@pytest.mark.optimized
@pytest.mark.slow
def test_the_readmes_commands_run(tmp_path, data_file):
    names = subprocess.check_output(["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, text=True)
    for name in filter(lambda name: (ROOT / name).is_file(), names.split("\0")):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)

    save_files(tmp_path)
    script = "".join(script for needs, script in blocks() if not needs)
    text = data_file("tiny_shakespeare.txt").read_text()
    for source in re.findall(r"--(?:config\.data\.(?:val_)?source|data)=([\w./-]+)(?:\s|$)", script):
        if source not in NAMED_DATASETS and f"--out={source}" not in script:
            files = [source] if Path(source).suffix else [f"{source}/{number}.txt" for number in range(8)]
            for number, name in enumerate(files):
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(text[number * 100_000 :][: 200_000 // len(files)])

    env = {name: value for name, value in os.environ.items() if not re.match("PYTHONPATH|MAKE|VENV|PYTEST_", name)}
    env |= {"PYTEST_FLAGS": "tests/test_package.py", "WORKERS": "0"}  # For `make test`.
    env["RUN_FLAGS"] = "--config.train.steps=20 --config.data.sample_chars=500000"  # For `make run`.
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    try:
        result = subprocess.run(["bash", "-c", PROLOGUE + script], cwd=tmp_path, env=env, timeout=1800, **options)
    finally:
        for folder in (".venv", "runs"):  # Gigabytes, which pytest would keep.
            shutil.rmtree(tmp_path / folder, ignore_errors=True)
    assert result.returncode == 0, result.stdout[-6000:]
    assert "--- sample ---" in result.stdout


def test_the_manuals_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("experiments/*/README.md")):
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page}: {target}"
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{page}: {target}#{anchor}"
