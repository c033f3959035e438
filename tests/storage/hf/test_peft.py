"""An exported adapter gives the run's logits in peft."""

import json

import numpy as np
import pytest
from small_models import CLASSIC, LLAMA, stored_model

import gptjax
from gptjax.storage.models import export_model, open_model

NANOCHAT = {"norm_scale": False, "embedding_norm": True, "qk_norm": True, "mlp": "relu2"}


@pytest.fixture
def tune(train, tmp_path):
    def run(config, changes, format="hf", **settings):
        export_model(stored_model(config, d_model=32, **changes), tmp_path / "base", format)
        settings |= {"train__steps": 2, "optimizer__learning_rate": 0.02, "optimizer__warmup_steps": 0}
        train(tmp_path / "run", train__init_from=tmp_path / "base", train__lora_rank=3, **settings)
        return open_model(tmp_path / "run")

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    "config, changes, format, trainable",
    [
        (CLASSIC, {"qkv_bias": True}, "hf", []),
        (CLASSIC, {"qkv_bias": True}, "hf", ["*.query.*", "*.value.kernel", "*.up.bias", "*_norm.scale"]),
        (LLAMA, {"mup_base_width": 16, "qk_norm": True}, "gptjax", ["blocks.*", "final_norm.*"]),
        (LLAMA, NANOCHAT, "hf", []),
    ],
    ids=["gpt2", "gpt2 in part", "our own with muP", "nanochat"],
)
def test_peft_gives_the_same_logits(tune, tmp_path, config, changes, format, trainable, recwarn):
    peft, torch, transformers = map(pytest.importorskip, ("peft", "torch", "transformers"))
    export_model(tune(config, changes, format, train__trainable=trainable), tmp_path / "adapter", "peft")
    if format == "hf":
        theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    else:
        assert not json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"]
        base = gptjax.load(tmp_path / "base").export(tmp_path / "hf", "hf").path
        theirs = transformers.AutoModelForCausalLM.from_pretrained(base)
        theirs = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")
    assert not [each for each in recwarn if "missing" in str(each.message)]

    tokens = np.random.default_rng(0).integers(29, size=(2, 40))
    with torch.no_grad():
        found = theirs.eval()(torch.tensor(tokens)).logits
    np.testing.assert_allclose(found, gptjax.load(tmp_path / "run").logits(tokens), atol=1e-4, rtol=0)
    assert np.abs(found.numpy() - gptjax.load(tmp_path / "base").logits(tokens)).max() > 0.1


@pytest.mark.one_version
@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"train__trainable": ["*.up.kernel", "token_embedding"]}, "trained token_embedding in full"),
        ({"model__norm_eps": 0.5}, "changed model.norm_eps"),
    ],
)
def test_what_an_adapter_cannot_hold_is_refused(tune, tmp_path, settings, cause):
    with pytest.raises(gptjax.Error, match=f"{cause}.*--format=hf"):
        export_model(tune(CLASSIC, {}, **settings), tmp_path / "adapter", "peft")
    assert not (tmp_path / "adapter").exists()


def test_a_model_without_lora_has_no_adapter(unbroken, tmp_path):
    with pytest.raises(gptjax.Error, match=r"trained with train\.lora_rank"):
        gptjax.load(unbroken).export(tmp_path / "adapter", "peft")
