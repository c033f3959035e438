import json
import subprocess
import sys

import pytest

import gptjax
from gptjax.config.loading import shipped_configs
from gptjax.main import main

pytestmark = pytest.mark.one_version


def test_each_printed_config_gives_the_same_settings_anywhere(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in [*shipped_configs(), "125m:trial", "gpt2:full", "gpt2_modern:trial", "shakespeare_best:full"]:
        assert main(["configs", name]) == 0
        (tmp_path / "mine.py").write_text(capsys.readouterr().out)
        assert gptjax.load_config("mine.py").to_dict() == gptjax.load_config(name).to_dict()


def test_the_list_needs_no_jax():
    program = "import sys; sys.modules['jax'] = None; from gptjax.cli import configs; from gptjax.main import parse; "
    program += "configs.run(parse(['configs', '--json']))"
    lines = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout.splitlines()
    listed = {each["name"]: each for each in map(json.loads, lines)}
    assert listed.keys() == shipped_configs().keys()
    assert listed["gpt2"]["variants"] == ["full", "trial"]
    assert listed["gpt2"]["description"].startswith("GPT-2 small")


@pytest.mark.parametrize(("name", "message"), [("tyni", "Choose one of"), ("gpt2:tiral", "It has: full, trial")])
def test_an_unknown_name(capsys, name, message):
    assert main(["configs", name]) == 2
    assert message in capsys.readouterr().err
