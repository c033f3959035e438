"""`eval` on prepared data, and training's validation, against NumPy on one window at a time."""

import json
import math
import random
import shutil

import numpy as np
import pytest
from runs import metrics
from small_models import log_softmax, stored_model

import gptjax
from gptjax.data.tokenizers.kinds import WordTokenizer
from gptjax.inference import LanguageModel
from gptjax.main import main
from gptjax.run.task import Step
from gptjax.run.validation import Validation
from gptjax.storage.run.workdir import Workdir

pytestmark = pytest.mark.one_version
WINDOW, WEIGHTS, EOS = 8, (0.75, 0.25), 256


@pytest.fixture(scope="module")
def config(run_file, tmp_path_factory):
    """A mixture with masks and a short window. The lighter source has most of the text."""
    folder, draw = tmp_path_factory.mktemp("sources"), random.Random(0)
    for name, letters, count in (("a", "abé ", 150), ("b", "0123456789", 600)):
        texts = ("x" + "".join(draw.choices(letters, k=draw.randint(2, 9))) for _ in range(count))
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    data = {"mixture": [folder / "a.jsonl", folder / "b.jsonl"], "weights": (3, 1), "document_masks": True}
    settings = {f"data.{key}": value for key, value in data.items()} | {"data.tokenizer": "byte"}
    settings |= {"train.sequence_length": WINDOW, "train.eval_tokens": 64, "optimizer.learning_rate": 2e-2}
    llama = {"num_layers": 1, "positions": "rope", "norm": "rmsnorm", "mlp": "swiglu"}
    return gptjax.load_config(run_file, settings | {f"model.{key}": value for key, value in llama.items()})


@pytest.fixture(scope="module")
def run(config, tmp_path_factory):
    return gptjax.train(config, tmp_path_factory.mktemp("run")).workdir


@pytest.fixture(scope="module")
def corpus(config):
    return gptjax.prepare(config)


def by_hand(lm, split, window=WINDOW, stride=WINDOW, masks=True):
    """Nats and bytes a token. With rotary positions, a masked document scores as it does alone."""
    ids, rows, ends = split.read(np.array([0]), len(split))[0].tolist(), [], []
    for at in range(1, len(ids)):
        seen = ids[max(0, math.ceil((at - window) / stride)) * stride : at]
        if masks and EOS in seen:
            seen = seen[len(seen) - 1 - seen[::-1].index(EOS) :]
        rows.append(seen + [0] * (16 - len(seen)))
        ends.append(len(seen) - 1)
    rows += [[0] * 16] * (512 - len(rows))  # One shape for every call.
    chosen = log_softmax(lm.logits(rows)[np.arange(len(ends)), ends])[np.arange(len(ends)), ids[1:]]
    return -chosen.mean(), np.mean(np.array(ids[1:]) != EOS)


def test_training_and_eval_give_the_weighted_loss_of_the_runs_own_windows_and_masks(run, corpus):
    lm, last = gptjax.load(run), metrics(run)[-1]
    nats, sizes = np.array([by_hand(lm, split) for split in corpus.validations]).T
    expected = pytest.approx([nats @ WEIGHTS, nats @ WEIGHTS / (sizes @ WEIGHTS) / math.log(2), *nats], abs=1e-5)
    assert [last["val_loss"], last["val_bpb"], *last["val_loss_by_source"]] == expected
    result = lm.evaluate(corpus.path)
    assert [result.loss, result.bits_per_byte, *result.loss_by_source] == expected
    assert (result.window, result.document_masks, result.tokens) == (WINDOW, True, corpus.val_tokens - 2)
    assert result.notes[0].startswith("This is the run's own measure")
    assert "Source 0 of the mixture has 75% of the weight" in result.notes[1]


def test_the_limit_of_the_earlier_steps_gives_their_figure(run, corpus):
    result = gptjax.load(run).evaluate(corpus.path, limit=64)
    assert (result.tokens, result.loss) == (64, pytest.approx(Workdir(run).checkpoints.notes(20)["score"], abs=1e-5))


def test_flags_override_the_run_and_the_output_says_so(run, corpus, capsys, monkeypatch):
    monkeypatch.setattr("gptjax.system.runtime.configure", lambda allocator: None)
    flags = "--window=16", "--stride=5", "--no-document_masks", "--json"
    assert main(["eval", f"--model={run}", f"--data={corpus.path}", *flags]) == 0
    out, err = capsys.readouterr()
    nats = [by_hand(gptjax.load(run), split, 16, 5, masks=False)[0] for split in corpus.validations]
    assert json.loads(out)["loss_by_source"] == pytest.approx(nats, abs=1e-5)
    assert "not the run's own measure: it validated with a window of 8, windows that do not overlap, document" in err


def test_an_export_keeps_its_runs_measure(run, corpus, tmp_path):
    assert gptjax.load(gptjax.load(run).export(tmp_path / "hf", "hf").path).window == WINDOW
    result = gptjax.load(gptjax.load(run).export(tmp_path / "ours").path).evaluate(corpus.path)
    assert result.loss == pytest.approx(metrics(run)[-1]["val_loss"], abs=1e-5)
    assert result.notes[0].startswith("This is the run's own measure")


def test_rounded_weights_are_scored_and_named(run, corpus):
    result = gptjax.load(run, quantize="int8").evaluate(corpus.path)
    assert 0 < abs(result.loss - metrics(run)[-1]["val_loss"]) < 0.01
    assert "it validated with float32 weights." in result.notes[0]


def test_text_is_scored_in_the_runs_window(run, tmp_path):
    lm, text = gptjax.load(run), "xab ab ab ba"
    (tmp_path / "a.txt").write_text(text)
    ids = [EOS, *text.encode()]
    log_probs = log_softmax(lm.logits([ids[:8], ids[4:12]]))
    nats = -log_probs[0, range(8), ids[1:9]].sum() - log_probs[1, range(4, 8), ids[9:]].sum()
    result = lm.evaluate(tmp_path / "a.txt")
    assert result.loss == pytest.approx(nats / 12, abs=1e-5) and "not the run's own measure" in result.notes[0]
    assert -lm.score(text, first=True).sum() == pytest.approx(nats, abs=1e-4)


def test_an_objectives_examples_the_dtype_and_the_last_limit_are_the_runs(run_file, train, tmp_path):
    @gptjax.register("objective", "some_targets", share=0.5)
    class SomeTargets(gptjax.Objective):
        def examples(self, batch, keys_B):
            return batch._replace(weights_BT=batch.weights_BT * (batch.inputs_BT < 15 * self.config.train.share))

    settings = {"objective": "some_targets", "share": 0.3, "dtype": "bfloat16", "final_eval_tokens": 400, "steps": 2}
    logged = train(tmp_path, model__num_layers=1, **{f"train__{key}": value for key, value in settings.items()})
    result = gptjax.load(tmp_path).evaluate(gptjax.prepare(gptjax.load_config(run_file)).path)
    assert (result.loss, result.dtype) == (pytest.approx(logged.val_loss, abs=1e-4), "bfloat16")
    assert 0 < result.tokens < 250 and "on the examples of some_targets" in result.notes[0]


def validated(config, corpus, params, resumed=None):
    """Step 10's validation."""
    settings = config.copy_and_resolve_references()
    settings.model.vocab_size = corpus.vocab_size
    trainer = gptjax.Trainer(settings, segmented=corpus.document_masks)
    step = Step(10, {}, None, trainer.initial_state()._replace(**params))
    Validation(trainer, corpus, resumed).after(step)
    return step


def test_a_run_that_began_unweighted_goes_on_ranking_its_checkpoints_so(config, run, corpus, tmp_path):
    old, params = Workdir(shutil.copytree(run, tmp_path / "old")), {"params": Workdir(run).read_params()}
    old.metrics_path.write_text(old.metrics_path.read_text().replace("val_loss_by_source", "other"))
    whole = config.copy_and_resolve_references()
    whole.train.eval_tokens = 10_000
    lm, step = gptjax.load(old.path), validated(whole, corpus, params, old)
    assert step.score == pytest.approx(by_hand(lm, corpus.validation)[0], abs=1e-5)
    assert step.measured["val_loss"] == pytest.approx(metrics(run)[-1]["val_loss"], abs=1e-5)
    assert abs(step.score - step.measured["val_loss"]) > 0.05
    assert "no weights on the mixture's sources" in lm.evaluate(corpus.path).notes[0]


def test_a_lossy_tokenizer_gives_no_bits_a_byte(run_file, tmp_path):
    config = gptjax.load_config(run_file, {"data.tokenizer": "word", "data.vocab_size": 4, "model.num_layers": 1})
    measured = validated(config, gptjax.prepare(config), {}).measured
    assert measured == {"val_loss": pytest.approx(math.log(4), abs=0.2), "val_bpb": None}
    (tmp_path / "a.txt").write_text("a rare word")
    lm = LanguageModel(stored_model(tokenizer=WordTokenizer(["a"], unk=True, eos=True), num_layers=1))
    result = lm.evaluate(tmp_path / "a.txt")
    assert (result.tokens, result.bits_per_byte) == (3, None) and "no bits per byte" in result.notes[0]
