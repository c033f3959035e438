"""An objective with weights and figures of its own and a frozen teacher; and that, with experts, on eight devices."""

import json
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from extended import assert_close, one_step, small_batch, small_trainer
from runs import finish, metrics, snapshot, spawn
from small_models import CLASSIC, log_softmax, stored_model

import gptjax
from gptjax.data.tokenizers.kinds import CharTokenizer
from gptjax.inference import LanguageModel
from gptjax.run.resume import frozen_fingerprints


def register():
    @gptjax.register("objective", "hinted", teacher="")
    class Hinted(gptjax.Objective):
        def loss(self, x_BTD, head, batch):
            hint_BTW, teachers_head = self.frozen(self.config.train.teacher, batch)
            guess_BTW = self.layer.linear("bridge", x_BTD, hint_BTW.shape[-1], ("embed", "mlp"))
            self.layer.add_loss("hint", jnp.square(guess_BTW - hint_BTW).mean())
            nats = super().loss(hint_BTW, teachers_head, batch)
            self.layer.log("teacher_loss", nats / batch.weights_BT.sum())  # Not a number, where there are no targets.
            return super().loss(x_BTD, head, batch)

    @gptjax.register("mlp", "routed")
    def routed(layer, x_BTD):
        """Its figure and its loss are of the whole microbatch, and no mean over rows."""
        D = layer.config.d_model
        chances_BTN = jax.nn.softmax(layer.linear("router", x_BTD, 4, ("embed", None)))
        layer.log("busiest", chances_BTN.mean(axis=(0, 1)).max())
        layer.add_loss("balance", jnp.square(chances_BTN.mean(axis=(0, 1))).sum())
        up = layer.weight("up", (4, D, D), "matrix", axes=(None, "embed", "mlp"))
        return layer.linear("out", jnp.einsum("btd,ndf,btn->btf", x_BTD, up, chances_BTN), D, ("embed", "embed"))


def write_teacher(folder, letters="abcdefghijk", **changes):
    stored = stored_model(CLASSIC, CharTokenizer(letters, eos=False), d_model=24, **changes)
    return LanguageModel(stored).export(folder).path


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    register()
    return write_teacher(tmp_path_factory.mktemp("teacher"))


@pytest.mark.parametrize("microbatch", [4, 1])
def test_the_teacher_is_an_argument_and_its_loss_is_logged(teacher, microbatch):
    trainer = small_trainer(train__objective="hinted", train__teacher=teacher, train__microbatch_size=microbatch)
    (before, after, found), batch, lm = one_step(trainer), small_batch(), gptjax.load(teacher)
    nats = -np.take_along_axis(log_softmax(lm.logits(batch.inputs_BT)), batch.targets_BT[..., None], -1)[..., 0]
    assert found["teacher_loss"] == pytest.approx(np.average(nats, weights=batch.weights_BT), rel=1e-5)
    assert (
        found["hint"] > 0 and (after["objective"]["bridge"]["kernel"] != before["objective"]["bridge"]["kernel"]).all()
    )
    assert trainer.step.memory_analysis().argument_size_in_bytes > 4 * (lm.parameters + 3 * trainer.parameters)


def test_plan_counts_the_teacher_and_the_objectives_weights(teacher):
    plain, hinted = (
        gptjax.plan(small_trainer(**how).config, "h100")
        for how in ({}, {"train__objective": "hinted", "train__teacher": teacher})
    )
    count = gptjax.load(teacher).parameters
    assert (hinted.parameters, hinted.objective_parameters) == (plain.parameters, 16 * 24)
    assert (hinted.frozen_model_parameters, hinted.memory["frozen_models"]) == (count, 4 * count)
    forward = 2 * (2 * (4 * 24 * 24 + 2 * 24 * 48) + 11 * 24) + 2 * 4 * 24 * 8
    assert hinted.flops_per_token - plain.flops_per_token == forward + 6 * 16 * 24


@pytest.mark.one_version
def test_a_run_resumes_with_its_teacher_and_stores_and_exports_without_it(teacher, train, unbroken, tmp_path):
    hinted = {"train__objective": "hinted", "train__teacher": unbroken, "train__steps": 6}
    train(tmp_path / "whole", **hinted)
    train(tmp_path / "paused", train__stop_after=3, **hinted)
    train(tmp_path / "paused", **hinted)
    assert metrics(tmp_path / "paused") == metrics(tmp_path / "whole")
    assert metrics(tmp_path / "whole")[-1]["hint"] < metrics(tmp_path / "whole")[0]["hint"]
    stored = (tmp_path / "paused/checkpoints/6/_METADATA").read_text()
    assert "bridge" in stored and "frozen" not in stored
    student = gptjax.load(gptjax.load(tmp_path / "paused").export(tmp_path / "out").path)
    assert student.params.keys() == gptjax.load(unbroken).params.keys()
    assert train(tmp_path / "tuned", train__init_from=tmp_path / "out", train__stop_after=1, **hinted).step == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "has 11 tokens, and this run 15. Set data.tokenizer="),
        ({"letters": "ABCDEFGHIJKLMNO"}, "whose tokenizer is not this run's"),
        ({"letters": "ABCDEFGHIJKLMNO", "context_length": 8}, "sees 8 tokens"),
    ],
)
def test_a_teacher_that_cannot_read_the_batch_is_refused(teacher, train, tmp_path, changes, message):
    with pytest.raises(gptjax.Error, match=message):
        train(tmp_path / "run", train__objective="hinted", train__teacher=write_teacher(tmp_path / "other", **changes))
    assert not (tmp_path / "run").exists()


@pytest.mark.one_version
def test_a_resume_refuses_a_teacher_whose_weights_have_changed(teacher, train, unbroken, tmp_path):
    lm, hinted = gptjax.load(unbroken), {"train__objective": "hinted", "train__teacher": tmp_path / "teacher"}
    lm.export(tmp_path / "teacher")
    train(tmp_path / "run", train__stop_after=1, train__steps=6, **hinted)
    shutil.rmtree(tmp_path / "teacher")
    lm.with_params(lm.params | {"head": lm.params["head"][::-1]}).export(tmp_path / "teacher")
    before = snapshot(tmp_path / "run")
    with pytest.raises(gptjax.Error, match=r"ran \S+teacher with other weights"):
        train(tmp_path / "run", train__steps=6, **hinted)
    assert snapshot(tmp_path / "run") == before


def test_a_name_that_a_layer_has_too_is_refused(teacher):
    gptjax.register("mlp", "hinting")(lambda layer, x: layer.log("hint", 1) or x)
    with pytest.raises(gptjax.Error, match=r"train.objective=hinted and a layer both log 'hint'"):
        small_trainer(model__mlp="hinting", train__objective="hinted", train__teacher=teacher).lower()


def on_meshes(teacher):
    """Two passes of eight rows on each."""
    register()
    chosen = {"model__mlp": "routed", "train__objective": "hinted", "train__teacher": teacher, "train__batch_size": 16}
    layouts = {
        "one": (1, {"train__microbatch_size": 8}),
        "data": (8, {"train__microbatch_size": 1}),
        "cube": (8, {"train__microbatch_size": 2, "mesh__fsdp": 2, "mesh__tensor": 2, "train__remat": "full"}),
    }
    found, fingerprints = {}, set()
    for name, (devices, layout) in layouts.items():
        trainer = small_trainer(jax.devices()[:devices], model__dropout=0.1, **chosen, **layout)
        found[name] = {key: value.tolist() for key, value in one_step(trainer)[2].items()}
        state = trainer.initial_state()
        fingerprints.add(frozen_fingerprints(state)[teacher])
    weights = state.params["blocks"]["mlp"]["up"], state.frozen[teacher].params["blocks"]["mlp"]["up"]["kernel"]
    return found | {"fingerprints": len(fingerprints), "shards": [w.addressable_shards[0].data.shape for w in weights]}


@pytest.mark.slow
def test_figures_losses_and_the_teacher_are_the_same_on_any_mesh(teacher):
    program = "-c", f"import runpy, sys; sys.path[:] = {sys.path}; runpy.run_path({__file__!r}, run_name='__main__')"
    found = json.loads(finish(spawn(teacher, program=program, devices=8))[0])
    assert {"busiest", "balance", "hint", "teacher_loss"} < found["one"].keys()
    assert_close(found["data"], found["one"])
    assert_close(found["cube"], found["one"])
    assert found["fingerprints"] == 1
    assert found["shards"] == [[3, 4, 8, 8], [2, 12, 24]]


if __name__ == "__main__":
    print(json.dumps(on_meshes(sys.argv[1])))
