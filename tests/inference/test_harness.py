"""Tasks of lm-evaluation-harness, from local files."""

import json
import math
import os

import numpy as np
import pytest
from runs import finish, spawn
from small_models import next_log_probs, random_text, small_model, stored_model
from test_pretrained import GPT2, require_hub

import gptjax
from gptjax.config.measure import Measure
from gptjax.data.tokenizers.kinds import WordTokenizer
from gptjax.inference import LanguageModel

pytestmark = pytest.mark.slow
# The harness's own lambada_openai, on a local file.
LAMBADA = {
    "output_type": "loglikelihood",
    "doc_to_text": "{{text.split(' ')[:-1]|join(' ')}}",
    "doc_to_target": "{{' '+text.split(' ')[-1]}}",
    "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
}


@pytest.fixture(autouse=True)
def offline_harness(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    monkeypatch.setenv("HF_DATASETS_CACHE", os.environ["GPTJAX_CACHE"])
    pytest.importorskip("lm_eval")


@pytest.fixture
def task(tmp_path):
    def write(name, records, **settings):
        if isinstance(records, list):
            (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
            records = tmp_path / f"{name}.jsonl"
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(records)}}, "test_split": "test"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **data, **settings}))  # JSON is YAML.
        return tmp_path / f"{name}.yaml"

    return write


def log_prob(context, answer):
    tokens = small_model().tokenizer.encode(context + answer)
    return next_log_probs(small_model(), tokens[:-1])[np.arange(len(tokens) - 1), tokens[1:]][-len(answer) :].sum()


@pytest.mark.optimized
def test_gpt2_on_the_first_200_of_lambada(task, data_file):
    """The expected values are those of transformers 5.27.1."""
    require_hub(GPT2)
    file = task("lambada", data_file("lambada_test.jsonl"), **LAMBADA)
    result = json.loads(finish(spawn("eval", f"--model={GPT2}", f"--tasks={file}", "--limit=200", "--json"))[0])
    assert (result["task"], result["examples"], result["acc"]) == ("lambada", 200, 0.37)
    assert result["perplexity"] == pytest.approx(35.737, abs=0.01)


def test_each_kind_of_request(task):
    lm, prompts, text = small_model(), [f"a{random_text(n, seed=n)}z" for n in range(9)], random_text(100)
    choices = ["ab", "cd", "ef"]
    best = [int(np.argmax([log_prob(prompt, f" {choice}") for choice in choices])) for prompt in prompts]
    answers = lm.generate(prompts, 6, temperature=0, stop="e")
    files = [
        task(
            "choose",
            [{"q": q, "a": (a + (i < 3)) % 3} for i, (q, a) in enumerate(zip(prompts, best, strict=True))],
            **{"output_type": "multiple_choice", "doc_to_text": "q", "doc_to_target": "a", "doc_to_choice": choices},
        ),
        task(
            "write",
            [{"q": q, "a": a + "x" * (i < 1)} for i, (q, a) in enumerate(zip(prompts, answers, strict=True))],
            **{"output_type": "generate_until", "doc_to_text": "q", "doc_to_target": "a"},
            generation_kwargs={"until": ["e"], "max_gen_toks": 6, "do_sample": False},
        ),
        task("roll", [{"t": text}], output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="t"),
    ]
    results = lm.evaluate_tasks(files)
    assert (results["choose"]["acc"], results["write"]["exact_match"]) == pytest.approx((6 / 9, 8 / 9))
    nats = -log_prob("\n", text[:80]) - log_prob(text[19:80], text[80:])
    assert results["roll"]["bits_per_byte"] == pytest.approx(nats / len(text.encode()) / math.log(2), abs=1e-4)


@pytest.mark.one_version
def test_a_runs_window_holds_and_a_lossy_tokenizer_gets_no_figures_a_byte(task):
    text, rolling = "a cat sat on a mat", {"output_type": "loglikelihood_rolling", "doc_to_text": ""}
    file = task("roll", [{"t": text}], **rolling, doc_to_target="t")
    lm = small_model().with_params(small_model().params)
    lm.measure = Measure(10, False, 1, 1, "float32", "next_token", None)
    nats = -log_prob("\n", text[:10]) - log_prob(text[7:10], text[10:])
    assert lm.evaluate_tasks(file)["roll"]["bits_per_byte"] == pytest.approx(nats / 18 / math.log(2), abs=1e-4)
    words = LanguageModel(stored_model(tokenizer=WordTokenizer(["a"], unk=True, eos=True), num_layers=1))
    assert {name for name, value in words.evaluate_tasks(file)["roll"].items() if value} == {"examples"}


def test_few_shots_and_a_context_longer_than_the_models(task):
    file = task("shots", [{"text": "a" * 50 + " b"}, {"text": "c" * 50 + " d"}], **LAMBADA, target_delimiter="")
    result = small_model().evaluate_tasks(file, limit=1, num_fewshot=1)["shots"]
    assert math.log(result["perplexity"]) == pytest.approx(
        -log_prob(("c" * 50 + " d\n\n" + "a" * 50)[-79:], " b"), 1e-4
    )


def test_the_table(task, tmp_path):
    file, model = task("last", [{"text": "a b"}, {"text": "c d"}], **LAMBADA), small_model().export(tmp_path / "m")
    rows = [line.split() for line in finish(spawn("eval", f"--model={model.path}", f"--tasks={file}"))[0].splitlines()]
    assert rows[0] == ["task", "examples", "metric", "value", "stderr"] and len(rows) == 4
    assert rows[2][:3] == ["last", "2", "perplexity"]
    assert float(rows[2][3]) == pytest.approx(math.exp(-(log_prob("a", " b") + log_prob("c", " d")) / 2), rel=1e-4)


def test_tasks_that_cannot_run(task, tmp_path):
    (tmp_path / "broken.yaml").write_text("task: [")
    beams = {"output_type": "generate_until", "doc_to_text": "t", "doc_to_target": "t"}
    for name, message in [
        ("lambada_opnai", "Did you mean lambada_openai"),
        (tmp_path / "absent.yaml", "no task file"),
        (tmp_path / "broken.yaml", "Cannot set up"),
        (task("lost", tmp_path / "lost.jsonl", **LAMBADA), "lost.jsonl"),
        (task("beams", [{"t": "a"}], **beams, generation_kwargs={"num_beams": 4}), "num_beams=4"),
    ]:
        with pytest.raises(gptjax.Error, match=message):
            small_model().evaluate_tasks(name)
