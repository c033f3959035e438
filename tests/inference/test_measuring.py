"""What a run measures beside its validation loss: named sets, samples, harness tasks and `on_eval`."""

import json
import math
import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from runs import finish, metrics, spawn_hosts, write_corpus

import gptjax

pytestmark = pytest.mark.one_version
PROMPTS = ["the ", "a cat"]
TOKENS = [[1, 2, 3]]


def start(run_file, workdir, settings=None, **options):
    return gptjax.train(gptjax.load_config(run_file, settings or {}), workdir, **options)


def plain_loss(lm, text, window=16):
    """Over windows that follow one another, from the logits alone."""
    ids, nats = lm.tokenizer.encode(text), 0.0
    for first in range(0, len(ids) - 1, window):
        piece = ids[first : first + window + 1]
        logits_TV = lm.logits([piece[:-1]])[0].astype(float)
        nats += (np.log(np.exp(logits_TV).sum(axis=1)) - logits_TV[np.arange(len(piece) - 1), piece[1:]]).sum()
    return nats / (len(ids) - 1)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    (folder / "short.txt").write_text("the mat ran off a cat and sat on a fat rat")
    sets = [f"short={folder / 'short.txt'}", f"long={write_corpus(folder / 'long.txt', seed=1)}"]
    return {"data.val_sets": sets, "train.sample_every": 5, "train.sample_tokens": 6, "train.sample_prompts": PROMPTS}


def figures(lm, step):
    return {"logit": lm.logits(TOKENS)[0, 0, 0], "twice": jnp.int32(2 * step), "nan": math.nan, "row": np.ones(2)}


@pytest.fixture(scope="module")
def measured(run_file, settings, tmp_path_factory):
    """The work directory, each step's model with its logits at the time, and the compilations so far."""
    workdir, kept, compiled, counts = tmp_path_factory.mktemp("measured"), {}, [], []

    def on_eval(lm, step):
        kept[step] = lm, lm.logits(TOKENS)
        found = figures(lm, step)
        counts.append(len(compiled))
        return found

    def listen(event, *_, **__):
        compiled.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    start(run_file, workdir, settings | {"train.keep_best": False}, on_eval=on_eval)
    jax.monitoring.unregister_event_duration_listener(listen)
    return workdir, kept, counts


def test_the_run_and_its_data_are_as_without_them_and_nothing_compiles_twice(measured, unbroken):
    workdir, _, counts = measured
    for line, plain in zip(metrics(workdir), metrics(unbroken), strict=True):
        assert {key: line[key] for key in plain} == plain
    assert len({json.dumps(json.loads((w / "run.json").read_text())["data"]) for w in (workdir, unbroken)}) == 1
    assert counts[0] == counts[1] > 0


def test_a_set_has_the_loss_of_its_text(measured, settings):
    workdir, kept, _ = measured
    for step, (lm, _) in kept.items():
        line, loss = metrics(workdir)[step - 1], plain_loss(lm, "the mat ran off a cat and sat on a fat rat")
        assert (line["val_loss/short"], line["val_bpb/short"]) == pytest.approx((loss, loss / math.log(2)), rel=1e-5)
    assert [line["step"] for line in metrics(workdir) if "val_loss/long" in line] == [10, 20]


def test_a_kept_model_stays_as_it_was_and_what_on_eval_returns_is_logged(measured):
    workdir, kept, _ = measured
    for step, (lm, logits) in kept.items():
        np.testing.assert_array_equal(lm.logits(TOKENS), logits)
        expected = {"logit": float(logits[0, 0, 0]), "twice": 2 * step, "nan": None, "row": [1.0, 1.0]}
        assert expected.items() <= metrics(workdir)[step - 1].items()
    assert not np.array_equal(kept[10][1], kept[20][1])
    np.testing.assert_array_equal(gptjax.load(workdir).logits(TOKENS), kept[20][1])


def test_samples_are_those_of_the_steps_model(measured):
    workdir, kept, _ = measured
    samples = {line["step"]: line["samples"] for line in metrics(workdir) if "samples" in line}
    texts = kept[10][0].generate(PROMPTS, 6, temperature=0.8, top_k=40, seed=0)
    assert list(samples) == [5, 10, 15, 20]
    assert samples[10] == [{"prompt": prompt, "text": text} for prompt, text in zip(PROMPTS, texts, strict=True)]


def test_a_failure_of_on_eval_comes_after_the_save_and_the_log_loses_nothing(run_file, settings, measured, tmp_path):
    for on_eval, kind, message in (
        (lambda lm, step: 1 / 0, ZeroDivisionError, "Saved step 10 "),
        (lambda lm, step: {"val_loss/long": 1}, gptjax.Error, "'val_loss/long', which the run logs already"),
        (lambda lm, step: {"model": lm}, gptjax.Error, "'model': .* cannot be logged"),
    ):
        with pytest.raises(kind, match=message):
            start(run_file, tmp_path, settings, on_eval=on_eval)
        assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["10"]
    start(run_file, tmp_path, settings, on_eval=figures)
    assert metrics(tmp_path) == metrics(measured[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.val_sets": ["words.txt"]}, "should be NAME=SOURCE"),
        ({"data.val_sets": ["=words.txt"]}, "should be NAME=SOURCE"),
        ({"data.val_sets": ["a="]}, "should be NAME=SOURCE"),
        ({"data.val_sets": ["a=x", "a=y"]}, "the name a twice"),
        ({"data.val_sets": ["a=missing.txt"]}, "val_sets, a: .*matches no file"),
        ({"data.val_sets": ["a=empty.txt"]}, "val_sets, a: There is no text"),
        ({"data.val_sets": ["a=foreign.txt"]}, "val_sets, a: The character 'Z'"),
        ({"data.val_sets": "a=x,b=y"}, "several sets as a list"),
        ({"train.eval_tasks": ["piqa"]}, "eval_tasks: Tasks need lm-evaluation-harness"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_anything_is_written(
    changes, message, run_file, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    (tmp_path / "empty.txt").write_text("")
    (tmp_path / "foreign.txt").write_text("Zebra")
    with pytest.raises(gptjax.Error, match=message):
        start(run_file, "run", changes)
    assert not (tmp_path / "run").exists()


def test_a_set_inside_the_training_folder_stays_in_it_with_a_warning(run_file, tmp_path, capsys):
    files = [write_corpus(tmp_path / name, seed) for seed, name in enumerate(("a.txt", "b.txt"))]
    plain, other = (
        gptjax.prepare(gptjax.load_config(run_file, {"data.source": tmp_path, "data.val_sets": sets}))
        for sets in ([], [f"b={files[1]}"])
    )
    assert plain.summary() == other.summary()
    assert f"the run also trains on {files[1]}" in capsys.readouterr().err


def test_prepared_pairs_bring_their_sets_which_score_as_a_validation_source_does(run_file, tmp_path):
    for name, count in (("pairs", 60), ("held", 20)):
        records = [{"q": f"{n}+{count}=", "a": str(n + count)} for n in range(count)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    held, out = tmp_path / "held.jsonl", tmp_path / "out"
    common = {"data.val_sets": [f"held={held}"], "data.val_fraction": 0.01, "train.steps": 1}
    raw = {"data.source": tmp_path / "pairs.jsonl", "data.prompt_field": "q", "data.text_field": "a"}
    gptjax.prepare(gptjax.load_config(run_file, common | raw | {"data.val_source": held}), out)
    held.unlink()
    start(run_file, tmp_path / "run", common | {"data.source": out})
    [line] = metrics(tmp_path / "run")
    assert (line["val_loss/held"], line["val_bpb/held"]) == (line["val_loss"], line["val_bpb"])


def test_a_set_whose_text_has_changed_is_prepared_again_in_its_place(run_file, tmp_path):
    for text in ("the cat sat", "a mat"):
        (tmp_path / "set.txt").write_text(text)
        gptjax.prepare(gptjax.load_config(run_file, {"data.val_sets": [f"a={tmp_path}/set.txt"]}), tmp_path / "out")
        [folder] = (tmp_path / "out/val_sets").iterdir()
        assert gptjax.data.open_corpus(folder).val_tokens == len(text)


def test_a_resume_tells_of_a_set_whose_text_has_changed(run_file, tmp_path, capsys):
    (tmp_path / "set.txt").write_text("the cat sat")
    config = gptjax.load_config(run_file, {"data.val_sets": [f"a={tmp_path}/set.txt"], "train.stop_after": 1})
    gptjax.train(config, tmp_path / "run")
    for text, told in (("the cat sat", False), ("a mat", True)):
        (tmp_path / "set.txt").write_text(text)
        gptjax.dry_run(None, tmp_path / "run")
        assert ("val_loss/a does not compare" in capsys.readouterr().err) == told


@pytest.fixture
def task_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    pytest.importorskip("lm_eval")

    def write(name, answers):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(json.dumps({"q": "the", "a": a}) for a in answers))
        task = {"task": name, "dataset_path": "json", "test_split": "test", "output_type": "loglikelihood"}
        task |= {"dataset_kwargs": {"data_files": {"test": str(tmp_path / f"{name}.jsonl")}}}
        task |= {"doc_to_text": "{{q}}", "doc_to_target": "{{a}}", "metric_list": [{"metric": "perplexity"}]}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
        return str(tmp_path / f"{name}.yaml")

    return write


@pytest.mark.slow
def test_a_sweep_logs_harness_tasks_and_refuses_those_that_cannot_run(run_file, task_file, settings, tmp_path):
    tasks = {"train.eval_tasks": [task_file("next", [" cat", " mat", "Z"])]}
    with pytest.raises(gptjax.Error, match="eval_tasks: The character 'Z'"):
        start(run_file, tmp_path / "run", tasks)
    with pytest.raises(gptjax.Error, match=r"none has\. In train\.eval_tasks: There is no task file"):
        gptjax.sweep(gptjax.load_config(run_file, {"train.eval_tasks": ["no.yaml"]}), tmp_path / "run", {"seed": [0]})
    assert not (tmp_path / "run").exists()

    config = gptjax.load_config(run_file, settings | tasks | {"train.eval_tasks_limit": 2})
    before = random.getstate(), np.random.get_state()[1].tolist()
    [run] = gptjax.sweep(config, tmp_path / "sweep", {"seed": [0]})
    assert before == (random.getstate(), np.random.get_state()[1].tolist())
    nats = [-scores[-4:].sum() for scores in gptjax.load(run.workdir).score(["the cat", "the mat"])]
    lines = [line for line in metrics(run.workdir) if "eval/next/perplexity" in line]
    assert [line["step"] for line in lines] == [10, 20] and {"samples", "val_loss/short"} <= lines[1].keys()
    assert lines[1]["eval/next/perplexity"] == pytest.approx(math.exp(np.mean(nats)), rel=1e-4)


ON_TWO_HOSTS = """
import json, sys, gptjax
from gptjax.main import parse

args = parse(sys.argv[1:])
gptjax.connect(args.coordinator, args.num_processes, args.process_id)
config, endings = gptjax.load_config(args.config, json.loads(%r)), []

def on_eval(lm, step):
    if (args.process_id, step) == failing:
        raise SystemExit("no more")
    logit = lm.logits([[1, 2, 3]])[0, 0, 0]
    return {"logit": logit} if args.process_id == 0 else {"loss": lm}

for failing in ((1, 10), (0, 20), None):
    try:
        endings.append(gptjax.train(config, args.workdir, on_eval=on_eval).status)
    except (SystemExit, gptjax.Error) as error:
        endings.append(type(error).__name__)
assert endings == [["Error", "SystemExit", "finished"], ["SystemExit", "Error", "finished"]][args.process_id], endings
"""


@pytest.mark.slow
def test_two_hosts_with_split_weights_measure_alike_whichever_callback_fails(run_file, settings, measured, tmp_path):
    each = [{"program": ("-c", ON_TWO_HOSTS % json.dumps(settings | {"mesh.fsdp": 2}))}] * 2
    finish(*spawn_hosts(f"--config={run_file}", f"--workdir={tmp_path}", devices=1, each=each))
    for line, alone in zip(metrics(tmp_path), metrics(measured[0]), strict=True):
        assert line.keys() == alone.keys() - {"twice", "nan", "row"}
        assert line.pop("samples", None) == alone.get("samples")
        assert line == pytest.approx({key: alone[key] for key in line}, abs=1e-4)
