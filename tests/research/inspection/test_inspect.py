"""From a spike's warning to the junk in its file, and the states that a run can be in."""

import json
import random
import shutil
from pathlib import Path

import pytest
from runs import metrics, snapshot, write_corpus

import gptjax
from gptjax.data import TrainLoader, open_corpus
from gptjax.main import main
from gptjax.run.trainer import Trainer
from gptjax.run.warnings import USUAL
from gptjax.storage.run.claim import Lease, is_claimed
from gptjax.system.files import as_path

pytestmark = pytest.mark.one_version

FIXTURES = Path(__file__).parents[2] / "fixtures" / "0.1.0"


def command(capsys, *arguments, status=0):
    capsys.readouterr()
    assert main([str(each) for each in arguments]) == status
    return capsys.readouterr()


@pytest.fixture(scope="module")
def junky(run_file, tmp_path_factory):
    """A run that meets one window of a second source, between two lines of its log, and the batches that it took."""
    folder = tmp_path_factory.mktemp("junky")
    (folder / "junk.txt").write_text("".join(random.Random(0).choices("\x1b[§\u202e#@", k=400)))
    sources = [str(write_corpus(folder / "words.txt")), str(folder / "junk.txt")]
    settings = {"data.mixture": sources, "data.weights": [0.9972, 0.0028], "train.batch_size": 2}
    settings |= {"train.steps": 100, "train.log_every": 50, "train.eval_every": 50, "train.keep_every": 50}
    settings |= {"optimizer.learning_rate": 1e-2, "train.diagnostics_every": 50}
    taken, put = [], Trainer.put

    def start(workdir, **more):
        return gptjax.train(gptjax.load_config(run_file, settings | more), workdir)

    def note(trainer, batch, *of_validation):
        taken.extend([] if of_validation else [batch])
        return put(trainer, batch, *of_validation)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "put", note)
        start(folder / "run")
    return folder, start, taken


def test_a_spike_between_lines_leads_to_the_junk_and_its_file(junky, capsys):
    folder, _, taken = junky
    before = snapshot(folder / "run")
    (warning,) = gptjax.inspect(folder / "run").warnings
    assert (warning.kind, warning.step) == ("spike", 90)  # Row 0.5 / 0.0028 of the run, at two a step.
    assert [line["step"] for line in metrics(folder / "run")] == [1, 50, 90, 100]

    shown = command(capsys, "inspect", f"--workdir={folder / 'run'}", "--step=90", "--json").out
    rows = [json.loads(line) for line in shown.splitlines()]
    assert [(row["step"], row["row"]) for row in rows] == [(90, 0), (90, 1)]
    for row in rows:
        (offset,) = row["offsets"]
        assert row["text"] == Path(row["source"]).read_text()[offset : offset + 17]
    (junk,) = [row for row in rows if row["source"].endswith("junk.txt")]
    assert junk["found_in"] == [f"{folder / 'junk.txt'}, line 1"]
    tokenizer = gptjax.load(folder / "run").tokenizer
    assert [row["text"][:-1] for row in rows] == list(map(tokenizer.decode, taken[89].inputs_BT))

    text = command(capsys, "inspect", f"--workdir={folder / 'run'}", "--step=90").out
    assert all(word in text for word in ("junk.txt", "\\u001b", "\\u202e", USUAL))
    assert not {"\x1b", "\u202e"} & set(text)
    assert snapshot(folder / "run") == before


def test_a_resumed_run_logs_and_warns_as_an_unbroken_one(junky, tmp_path, capsys):
    folder, start, _ = junky
    start(tmp_path, **{"train.stop_after": 87})
    paused = gptjax.inspect(tmp_path)
    assert (paused.status, paused.step, paused.warnings) == ("paused", 87, [])
    assert paused.seconds_left == pytest.approx(13 * 2 * 16 / paused.tokens_per_second)
    capsys.readouterr()
    start(tmp_path)
    assert metrics(tmp_path) == metrics(folder / "run")
    assert capsys.readouterr().err.count(gptjax.inspect(folder / "run").warnings[0].text) == 2  # Then, and at the end.


def test_the_state_has_checkpoints_and_the_latest_layers(junky, capsys):
    workdir = junky[0] / "run"
    state = json.loads(command(capsys, "inspect", f"--workdir={workdir}", "--json").out)
    assert [state[key] for key in ("status", "step", "checkpoints", "kept")] == ["finished", 100, [50, 100], [50, 100]]
    assert (state["layers_step"], state["layers"]) == (100, metrics(workdir)[-1]["layers"])
    text = command(capsys, "inspect", f"--workdir={workdir}").out
    assert all(word in text for word in (f"{state['best']} (best, kept)", "attention_logit_max", "spiked at step 90"))


def test_a_branch_shows_its_trunks_batches_up_to_where_they_part(junky, tmp_path):
    folder, start, _ = junky
    trunk, branch = shutil.copytree(folder / "run", tmp_path / "trunk"), tmp_path / "branch"
    start(branch, **{"train.branch_from": f"{trunk}@50", "data.weights": [0.01, 0.99], "train.stop_after": 51})
    assert gptjax.inspect(branch).branch == {"from": str(trunk), "step": 50}
    assert gptjax.inspect(branch, 50) == gptjax.inspect(trunk, 50)
    assert {row.source for row in gptjax.inspect(branch, 51).rows} == {str(folder / "junk.txt")}
    shutil.rmtree(trunk)
    with pytest.raises(gptjax.Error, match="had other data"):
        gptjax.inspect(branch, 50)


def test_a_run_is_running_then_interrupted_and_its_data_is_never_taken_for_other(run_file, tmp_path, monkeypatch):
    monkeypatch.setenv("GPTJAX_CACHE", str(tmp_path / "cache"))
    source, seen = write_corpus(tmp_path / "words.txt"), []

    def look(_):
        seen.append(gptjax.inspect(tmp_path / "run").status)
        raise RuntimeError

    with pytest.raises(RuntimeError):
        gptjax.train(gptjax.load_config(run_file, {"data.source": str(source)}), tmp_path / "run", on_log=look)
    assert [*seen, gptjax.inspect(tmp_path / "run").status] == ["running", "interrupted"]
    future = gptjax.inspect(tmp_path / "run", 20)
    shutil.rmtree(tmp_path / "cache")
    assert gptjax.inspect(tmp_path / "run", 20) == future
    write_corpus(source, seed=1)
    with pytest.raises(gptjax.Error, match="now gives other tokens"):
        gptjax.inspect(tmp_path / "run", 20)


def test_a_lease_counts_until_it_is_given_up(tmp_path):
    lease = Lease(as_path(tmp_path))
    assert is_claimed(as_path(tmp_path))
    lease.close()
    assert not is_claimed(as_path(tmp_path))


def test_whole_examples_show_their_prompts_their_ends_and_their_records(run_file, tmp_path):
    pairs = [{"q": f"ask {n:04}?", "a": f"it is {n:04}"} for n in range(200)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    data = {"source": str(tmp_path / "pairs.jsonl"), "prompt_field": "q", "text_field": "a", "tokenizer": "byte"}
    settings = {f"data.{key}": value for key, value in data.items()} | {
        "model.context_length": 48,
        "train.stop_after": 1,
    }
    gptjax.train(gptjax.load_config(run_file, settings), tmp_path / "run")
    for row in gptjax.inspect(tmp_path / "run", 3).rows:
        numbers = [int(place.rpartition(" ")[2]) - 1 for place in row.found_in]
        shown = [(piece.get("text", "END"), piece["scored"]) for piece in row.pieces]
        assert shown == [
            each for n in numbers for each in ((pairs[n]["q"], False), (pairs[n]["a"], True), ("END", True))
        ]
        assert (len(numbers), row.scored_tokens) == (2, 22)


def test_a_run_of_the_first_release_needs_none_of_its_extensions(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "old"))
    assert (gptjax.inspect("extended").step, gptjax.inspect("extended").checkpoints) == (4, [4])
    settings, corpus = json.loads(Path("extended/config.json").read_text()), open_corpus("prepared")
    sizes = {"context_length": settings["train"]["sequence_length"], "batch_size": settings["train"]["batch_size"]}
    batch = TrainLoader(corpus, **sizes, seed=settings["seed"]).batch(2)
    expected = [corpus.tokenizer.decode([*x, y[-1]]) for x, y in zip(batch.inputs_BT, batch.targets_BT, strict=True)]
    assert [row.text for row in gptjax.inspect("extended", 2).rows] == expected


def test_mistakes_are_named(junky, tmp_path, capsys):
    for flags, words in (
        ([f"--workdir={tmp_path}"], "There is no run"),
        ([f"--workdir={FIXTURES / 'sweep'}"], "is a folder of runs"),
        ([f"--workdir={junky[0] / 'run'}@60"], "and --step for one of its steps"),
        ([f"--workdir={junky[0] / 'run'}", "--step=0"], "from 1 to 100"),
        ([f"--workdir={junky[0] / 'run'}", "--step=101"], "from 1 to 100"),
    ):
        assert words in command(capsys, "inspect", *flags, status=2).err


def test_train_ends_by_saying_that_the_run_diverged_also_when_it_is_repeated(run_file, tmp_path, capsys):
    flags = "train", f"--config={run_file}", f"--workdir={tmp_path}", "--config.optimizer.learning_rate=10"
    flags += ("--config.optimizer.weight_decay=0", "--config.train.sample_tokens=5")
    for _ in range(2):
        assert command(capsys, *flags).out.splitlines()[-1].startswith(gptjax.inspect(tmp_path).message)
    out, err = command(capsys, *flags, "--json")
    assert (json.loads(out)["status"], gptjax.inspect(tmp_path).status) == ("finished", "diverged")
    assert "The run diverged" in err.splitlines()[-1]
