"""What each release stored still opens, resumes and gives the same outputs. What a later one stores is refused."""

import json
import shutil
from pathlib import Path

import pytest
from fixtures.make import PAUSE, config_of, losses, outputs_of_corpus, outputs_of_model
from fixtures.make_extended import HERE, sample
from runs import snapshot

import gptjax
from gptjax.config import Config, build, extensions
from gptjax.config.model import layer_windows
from gptjax.data.preparation.vocabulary import TRAINERS
from gptjax.data.tokenizers.kinds import ByteTokenizer
from gptjax.research.sweep.grid import expand

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("fixtures/*/recorded.json"))


@pytest.fixture(scope="module", autouse=True)
def early_extensions():
    extensions.import_file(HERE / "early_extensions.py")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def recorded(request, tmp_path, monkeypatch):
    """The outputs that a release recorded. The current folder becomes a copy of its files."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return json.loads(Path("recorded.json").read_text())


def test_the_first_release_is_among_them():
    assert "0.1.0" in [folder.name for folder in RELEASES]


@pytest.mark.parametrize("name", ["prepared", "words", "mixture"])
def test_prepared_data_opens(recorded, name):
    assert outputs_of_corpus(name) == recorded["corpora"][name]


@pytest.mark.optimized
@pytest.mark.parametrize("name", ["adamw", "muon", "float32", "int8", "extended", "extended-int8", "toy"])
def test_a_model_gives_its_recorded_logits_and_sample(recorded, name):
    assert outputs_of_model(name) == pytest.approx(recorded["logits"][name], abs=1e-3 if "int8" in name else 1e-5)
    assert sample(name) == recorded["samples"][name]


@pytest.mark.parametrize(
    "name", ["muon", "extended", *(pytest.param(n, marks=pytest.mark.slow) for n in ("adamw", "toy"))]
)
def test_a_run_resumes_to_its_recorded_end(recorded, name):
    run = recorded["runs"][name]
    assert len(losses(name)) == PAUSE
    result = gptjax.train(gptjax.load_config(HERE / "defaults.py", run["settings"]), name)
    assert [start["step"] for start in json.loads(Path(name, "run.json").read_text())["starts"]] == [0, PAUSE]
    assert losses(name) == pytest.approx(run["losses"], abs=1e-4)
    assert result.val_loss == pytest.approx(run["val_loss"], abs=1e-4)


@pytest.mark.one_version
def test_a_new_run_with_early_extensions_repeats_the_recorded_one(recorded, capsys):
    """Their keys are theirs, though gptjax has taken up the same names."""
    run = recorded["runs"]["extended"]
    gptjax.train(gptjax.load_config(HERE / "defaults.py", run["settings"]), "anew")
    assert losses("anew") == pytest.approx(run["losses"], abs=1e-4)
    notes = capsys.readouterr().err
    for key in ("model.block", "model.sliding_window", "model.window_pattern", "train.trainable"):
        assert f"gptjax's own {key} is off" in notes


def test_an_early_extensions_key_is_ours_again_where_it_is_not_chosen(recorded):
    theirs = gptjax.load_config(HERE / "defaults.py", recorded["runs"]["extended"]["settings"])
    assert (theirs.model.block, theirs.model.sliding_window, theirs.train.trainable) == (2, 6, 2)
    chosen, baseline = expand(build(Config, theirs), {"model.attention": ["blocks", "causal"]}, None)
    assert (chosen[1].model.block, chosen[1].model.sliding_window) == (2, 6)
    assert (baseline[1].model.block, baseline[1].model.sliding_window) == ("pre_norm", None)
    ours = build(Config, gptjax.load_config("tiny", {"model.sliding_window": "5"})).model
    assert (set(layer_windows(ours)), set(layer_windows(chosen[1].model))) == ({5}, {None})


@pytest.mark.one_version
def test_what_has_no_checksums_is_still_held_to_what_it_has(recorded):
    tokenizer = Path("adamw/tokenizer/gptjax_tokenizer.json")
    tokenizer.write_text(json.dumps(json.loads(tokenizer.read_text()) | {"kind": "unigram"}))
    with pytest.raises(gptjax.Error, match="not the one that it was trained with"):
        gptjax.load("adamw")
    for path in Path("muon/checkpoints/4/ocdbt.process_0/d").iterdir():
        path.write_bytes(b"")
    with pytest.raises(gptjax.Error, match=r"No checkpoint .* opens"):
        gptjax.load("muon")


def test_a_finished_sweep_is_recognised(recorded):
    sweep, before = recorded["sweep"], snapshot(Path("sweep"))
    runs = gptjax.sweep(config_of(sweep["settings"]), "sweep", sweep["grid"])
    assert [(run.status, run.val_loss) for run in runs] == [("finished", loss) for loss in sweep["val_losses"]]
    assert snapshot(Path("sweep")) == before


USES = {
    "load": lambda folder, _: gptjax.load(folder),
    "resume": lambda folder, recorded: gptjax.train(config_of(recorded["runs"][folder]["settings"]), folder),
    "read": lambda folder, _: gptjax.prepare(config_of({"data.source": folder})),
    "continue": lambda folder, _: gptjax.prepare(gptjax.load_config("toy"), folder),
    "sweep": lambda folder, r: gptjax.sweep(config_of(r["sweep"]["settings"]), folder, r["sweep"]["grid"]),
    "report": lambda folder, _: gptjax.report(folder, samples=0),
}


@pytest.mark.parametrize(
    ("file", "use"),
    [
        ("adamw/config.json", "load"),
        ("adamw/config.json", "resume"),
        ("adamw/run.json", "resume"),
        ("adamw/tokenizer/gptjax_tokenizer.json", "load"),
        ("float32/config.json", "load"),
        ("int8/config.json", "load"),
        ("int8/tokenizer/gptjax_tokenizer.json", "load"),
        ("prepared/preparation.json", "continue"),
        ("prepared/corpus.json", "read"),
        ("prepared/tokenizer/gptjax_tokenizer.json", "read"),
        ("mixture/corpus.json", "read"),
        ("mixture/source-1/corpus.json", "read"),
        ("sweep/*/sweep.json", "sweep"),
        ("sweep/*/sweep.json", "report"),
        ("sweep/*/run.json", "report"),
    ],
)
def test_a_newer_format_is_refused_and_left_as_it_is(recorded, file, use):
    path = min(Path().glob(file))
    path.write_text(json.dumps({"format_version": 1000, "format": "gptjax"}))
    before = snapshot(Path())
    with pytest.raises(gptjax.Error, match=rf"{path.name} has format 1000, but this gptjax reads up to \d+. Upgrade"):
        USES[use](path.parts[0], recorded)
    assert snapshot(Path()) == before


@pytest.mark.slow
def test_a_run_keeps_its_tokenizer_under_another_sentencepiece(train, tmp_path, monkeypatch):
    """Its versions 0.2.2 and 0.2.3 train different unigram models on the same text."""
    settings = {"data__tokenizer": "bpe", "data__vocab_size": 280}
    train(tmp_path / "run", **settings, train__stop_after=1)
    record = json.loads((tmp_path / "run/run.json").read_text())
    record["starts"][0]["versions"]["sentencepiece"] = "0.0.1"
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    (tmp_path / "run/originals.json").unlink()
    monkeypatch.setenv("GPTJAX_CACHE", str(tmp_path / "another machine"))
    monkeypatch.setitem(TRAINERS, "bpe", lambda *_: ByteTokenizer())
    assert train(tmp_path / "run", **settings).status == "finished"
