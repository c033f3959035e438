"""Work that version 0.1.0 stored goes on with its data, and new work takes none of what that misread."""

import json
import shutil
from pathlib import Path

import pytest
from runs import metrics

import gptjax
from gptjax.config import Config, build
from gptjax.config.earlier import EARLIER, as_earlier
from gptjax.system.files import as_path, write_json

pytestmark = pytest.mark.one_version
LINES = [f"Line {number} of the practice." for number in range(20)]
FILES = {
    "splits/train.jsonl": "".join(json.dumps({"text": line}) + "\n" for line in LINES),
    "splits/test.jsonl": json.dumps({"text": "The exam."}),
    "nested.json": json.dumps({"data": [{"title": line[:7], "paragraphs": [{"context": line}]} for line in LINES]}),
    "no_header.csv": "".join(f"the {animal} ran off\n" for animal in ("dog", "cat", "hen", "fox")),
    "pairs.jsonl": "".join(json.dumps({"prompt": line[:7], "answer": "yes"}) + "\n" for line in LINES),
}
BASE = {"data.tokenizer": "byte", "data.val_fraction": 0.3}
CASES = {
    "splits": {"data.source": "splits"},
    "nested": {"data.source": "nested.json"},
    "no_header": {"data.source": "no_header.csv"},
    "pairs": {"data.source": "pairs.jsonl", "data.prompt_field": "prompt"},
    "plain": {"data.source": "splits/train.jsonl"},
    "mixture": {"data.mixture": ["splits/train.jsonl", "splits/test.jsonl"]},
}
# As version 0.1.0 gave them: how the name of the folder in the cache begins, and how the fingerprint does.
RELEASED = {
    "splits": ("c514225e", "39cc5670"),
    "nested": ("9cae6daf", "ea5ee66d"),
    "no_header": ("7298fe9d", "4d32339e"),
    "pairs": ("07e7af1c", "9d2378d5"),
    "plain": ("952769bf", "9e5e2421"),
    "mixture": ("f892ee68", "3ef5789d"),
}
CHANGES = {"splits": r"not train on .*test\.jsonl", "nested": "not plain which field", "no_header": "looks like data"}
SHORT = {"train.steps": 4, "train.log_every": 1, "train.sample_tokens": 0, "optimizer.warmup_steps": 1}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPTJAX_CACHE", str(tmp_path / "cache"))
    Path("splits").mkdir()
    for name, content in FILES.items():
        Path(name).write_text(content)


def config_of(case, more=None):
    return gptjax.load_config("toy", BASE | SHORT | CASES[case] | (more or {}))


def age(folder):
    """Takes out of the stored files what version 0.1.0 did not write."""
    for path in Path(folder).rglob("originals.json"):
        path.unlink()
    for path in [*Path(folder).rglob("config.json"), *Path(folder).rglob("sweep.json")]:
        content = json.loads(path.read_text())
        for key in EARLIER:
            content["settings"].pop(key) if "settings" in content else content["data"].pop(key.partition(".")[2])
        path.write_text(json.dumps(content, indent=2))


@pytest.mark.parametrize("case", CASES)
def test_the_first_rules_give_the_released_tokens_in_the_released_folder(case):
    corpus = gptjax.prepare(config_of(case, EARLIER))
    assert (Path(corpus.path).name[:8], corpus.fingerprint[:8]) == RELEASED[case]


@pytest.mark.parametrize("case", CASES)
def test_a_released_folder_is_taken_as_done_only_if_it_reads_the_same(case, capsys):
    gptjax.prepare(config_of(case, EARLIER), "out")
    capsys.readouterr()
    if case in CHANGES:
        with pytest.raises(gptjax.Error, match=f"set data.source=.*out.*{CHANGES[case]}"):
            gptjax.prepare(config_of(case), "out")
    else:
        corpus = gptjax.prepare(config_of(case), "out")
        assert "Prepared" not in capsys.readouterr().err
        assert corpus.packing == ("whole" if case == "pairs" else "stream")
    named = gptjax.load_config("toy", {"data.source": "out", "data.packing": "stream"})
    assert gptjax.prepare(named).fingerprint[:8] == RELEASED[case][1]


def test_a_new_run_takes_no_misread_data_from_the_cache():
    assert [gptjax.prepare(config_of("splits", more)).documents for more in (EARLIER, {})] == [21, 20]
    gptjax.prepare(config_of("nested", EARLIER))
    with pytest.raises(gptjax.Error, match="not plain which field"):
        gptjax.prepare(config_of("nested"))


def test_a_record_that_was_skipped_as_broken_counts_wherever_it_lies():
    Path("late.jsonl").write_text(FILES["splits/train.jsonl"] * 50 + '{"text": 42}')
    late = {"data.source": "late.jsonl", "data.skip_broken": True}
    gptjax.prepare(config_of("plain", late | EARLIER), "out")
    with pytest.raises(gptjax.Error, match=r"take other text from .*late\.jsonl"):
        gptjax.prepare(config_of("plain", late), "out")


@pytest.mark.parametrize(
    ("case", "said"),
    [
        ("splits", "would not train on"),
        pytest.param("pairs", "would keep them whole", marks=pytest.mark.slow),
    ],
)
def test_a_run_resumes_by_the_command_that_began_it(case, said, capsys):
    gptjax.train(config_of(case, EARLIER), "unbroken")
    gptjax.train(config_of(case, EARLIER | {"train.stop_after": 2}), "run")
    age("run")
    gptjax.train(config_of(case, {"train.stop_after": 3}), "run")
    shutil.rmtree("cache")
    capsys.readouterr()
    gptjax.train(config_of(case), "run")
    assert said in capsys.readouterr().err
    assert metrics("run") == metrics("unbroken")


def test_a_value_that_is_asked_for_wins():
    for asked in ({"data.reading_rules": 2}, {"data.packing": "whole"}):
        data = as_earlier(build(Config, config_of("pairs", asked)), EARLIER).data
        assert {"data.reading_rules": data.reading_rules, "data.packing": data.packing} == EARLIER | asked


@pytest.mark.slow
def test_a_sweep_keeps_its_runs_and_its_rules(capsys):
    (first,) = gptjax.sweep(config_of("splits", EARLIER), "sweep", {"seed": [0]})
    age("sweep")
    for left in (1, 0):
        runs = gptjax.sweep(config_of("splits"), "sweep", {"seed": [0, 1]})
        assert f"{left} of 2 runs to train" in capsys.readouterr().err
    assert runs[0] == first
    shutil.rmtree(first.workdir)  # The runs that came later hold the rules too.
    assert gptjax.sweep(config_of("splits"), "sweep", {"seed": [1]}, dry_run=True)[0].status == "finished"


def test_a_sweep_on_a_bucket_finds_its_data_by_the_released_name(bucket):
    write_json(as_path(bucket) / "seed=0-0123456789/sweep.json", {"settings": {"seed": 0}}, 1)
    gptjax.sweep(gptjax.load_config("toy"), bucket, {"seed": [0]}, dry_run=True)
    assert [path.name for path in (as_path(bucket) / "data").iterdir()] == ["f09ab1a112"]
