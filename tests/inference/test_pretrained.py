"""Real models from the Hub. The expected values are those of transformers 5.27.1 on PyTorch 2.13, in float32."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from extended import manual_code
from hub import require_hub
from runs import metrics
from safetensors import safe_open

import gptjax
from gptjax.data import TrainLoader, load_tokenizer
from gptjax.inference.decoding import Decoder
from gptjax.inference.programs import program
from gptjax.inference.scoring import Window, score_groups

pytestmark = [pytest.mark.slow, pytest.mark.optimized]
GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
INSTRUCT = f"{SMOLLM}-Instruct"
# Those that version 0.1.0 gave their tokenizers, by which the data that it prepared knows them.
FINGERPRINTS = {
    GPT2: "0b643d2fa13a8f2230df69c2b2f276df",
    SMOLLM: "1cb784de02e08ef66e1a286cb72c72a6",
    INSTRUCT: "aebd68aafada5d354a083f4c66d9950a",
}
PROMPTS = ["Alan Turing theorized that computers would one day become", "The meaning of life is", "def fibonacci(n):\n"]
PARAMETERS = {GPT2: 124_439_808, SMOLLM: 134_515_008}
LOSSES = {GPT2: 3.17647, SMOLLM: 2.71349}
BATCH_LOSSES = {GPT2: 3.77078, SMOLLM: 3.11059}  # Of the first 2,048 tokens, as eight rows.
GREEDY = {
    GPT2: [
        " the most powerful machines on the planet.\n\nThe computer is a machine that can perform complex "
        "calculations, and it can",
        " not the same as the meaning of death.\n\nThe meaning of life is not the same as the meaning of death",
        "\nreturn n\n\ndef fibonacci(n):\n\nreturn n\n\ndef fibonacci(n",
    ],
    SMOLLM: [
        " so powerful that they would be able to solve problems that were previously beyond human comprehension. He "
        "also predicted that computers would be",
        " to be found in the meaning of the universe.\n\nThe meaning of life is to be found in the meaning of",
        "\tif n == 0:\n\t\treturn 0\n\tif n == 1:\n\t\treturn ",
    ],
}


def wikitext_loss(lm, data_file):
    """Over the first 4,096 tokens, as four windows."""
    tokens = lm.tokenizer.encode(data_file("wikitext2_test.txt").read_text("utf-8")[:40_000])
    windows = [Window(tokens[at : at + 1024], 1023) for at in range(0, 4096, 1024)]
    return -score_groups(lm.model, lm.params, [windows])[0].log_probs.mean(dtype=np.float64)


def assert_unchanged_in_transformers(lm, name, folder):
    """Returns the export's tokenizer there."""
    transformers = pytest.importorskip("transformers")
    lm.export(folder, format="hf")
    assert lm.tokenizer.fingerprint == load_tokenizer(folder).fingerprint == FINGERPRINTS[name]
    before, after = (transformers.AutoTokenizer.from_pretrained(each) for each in (name, folder))
    for key in ("__class__", "special_tokens_map", "added_tokens_decoder", "chat_template", "model_max_length"):
        assert getattr(after, key) == getattr(before, key), key
    text = f"{PROMPTS[2]} 12 é<|endoftext|><|im_start|>"
    assert after(text).input_ids == before(text).input_ids
    assert before(PROMPTS[2]).input_ids == lm.start_tokens + lm.tokenizer.encode(PROMPTS[2])
    generation, again = (transformers.GenerationConfig.from_pretrained(each) for each in (name, folder))
    assert again == generation and lm.tokenizer.end_ids == [generation.eos_token_id]
    config, again = (transformers.AutoConfig.from_pretrained(each) for each in (name, folder))
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        assert getattr(again, key) == getattr(config, key), key
    return after


@pytest.mark.parametrize("name", [GPT2, SMOLLM])
def test_the_reference_values(name, data_file, tmp_path):
    require_hub(name)
    lm = gptjax.load(name)
    assert lm.parameters == PARAMETERS[name]
    assert lm.generate(PROMPTS, 24, temperature=0) == GREEDY[name]
    assert lm.generate(PROMPTS[0], 24, temperature=0) == GREEDY[name][0]
    assert wikitext_loss(lm, data_file) == pytest.approx(LOSSES[name], abs=1e-3)
    assert_unchanged_in_transformers(lm, name, tmp_path)


def test_a_chat_model_answers_the_same_after_the_round_trip(tmp_path):
    require_hub(INSTRUCT)
    tokenizer = assert_unchanged_in_transformers(gptjax.load(INSTRUCT), INSTRUCT, tmp_path)
    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(tmp_path)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**given, max_new_tokens=20)[0, given.input_ids.shape[1] :]
    assert tokenizer.decode(reply) == "The capital of France is Paris.<|im_end|>"


def test_import_then_export_returns_the_weights_bit_for_bit(tmp_path):
    original = require_hub(GPT2)
    gptjax.load(gptjax.load(GPT2).export(tmp_path / "ours").path).export(tmp_path / "hf", format="hf")
    with safe_open(original, "numpy") as before, safe_open(tmp_path / "hf/model.safetensors", "numpy") as after:
        names = [name for name in list(before.keys()) if not name.endswith(".attn.bias")]  # The causal mask.
        assert sorted(after.keys()) == sorted(f"transformer.{name}" for name in names)
        for name in names:
            assert before.get_tensor(name).tobytes() == after.get_tensor(f"transformer.{name}").tobytes(), name


def test_int8(tmp_path, data_file):
    require_hub(GPT2)
    export = gptjax.load(GPT2, quantize="int8").export(tmp_path)
    assert export.bytes <= 0.27 * 4 * PARAMETERS[GPT2]
    lm = gptjax.load(tmp_path)
    assert wikitext_loss(lm, data_file) <= LOSSES[GPT2] + 0.01
    assert lm.generate(PROMPTS, 24, temperature=0) == [lm.generate(prompt, 24, temperature=0) for prompt in PROMPTS]


def decoding_loss(lm, tokens_BT):
    """One token of each row at a time, through the cache, compiled as a batch's decoding is."""

    def losses(model, params, tokens_BT):
        def step(caches, at):
            positions_B1 = jax.numpy.full((len(tokens_BT), 1), at)
            x_B1D, head, caches = model.forward(
                params, tokens_BT[:, at, None], positions_BT=positions_B1, caches=caches
            )
            return caches, -jax.nn.log_softmax(head.logits(x_B1D)[:, 0])[
                np.arange(len(tokens_BT)), tokens_BT[:, at + 1]
            ]

        with model.execution.precision_scope():
            return jax.lax.scan(step, model.empty_caches(*tokens_BT.shape), np.arange(tokens_BT.shape[1] - 1))[1]

    params = Decoder(lm.model, lm.params, tokens_BT.tolist(), 0)._params
    return np.asarray(program(losses, "a few rows")(lm.model, params, tokens_BT)).mean(dtype=np.float64)


@pytest.mark.parametrize("name", [GPT2, SMOLLM])
def test_int8_decoding_at_batch_8_keeps_the_loss(name, data_file):
    """Scoring converts the weights, but here the activations are rounded too, and SmolLM2's have outliers."""
    require_hub(name)
    lm = gptjax.load(name, quantize="int8")
    tokens = lm.tokenizer.encode(data_file("wikitext2_test.txt").read_text("utf-8")[:40_000])
    assert decoding_loss(lm, np.int32(tokens[: 8 * 256]).reshape(8, -1)) == pytest.approx(BATCH_LOSSES[name], abs=0.01)


def test_loading_needs_no_pytorch():
    require_hub(GPT2)
    code = f"import sys, gptjax; gptjax.load('{GPT2}'); assert not {{'torch', 'transformers'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_fine_tuning_starts_at_the_models_own_loss_and_lowers_it(tmp_path, data_file):
    require_hub(GPT2)
    (tmp_path / "a.txt").write_text(data_file("tiny_shakespeare.txt").read_text()[:40_000])
    config = gptjax.default_config()
    config.data.update(source=str(tmp_path / "a.txt"), val_fraction=0.05)
    config.optimizer.update(learning_rate=1e-4, warmup_steps=1)
    config.train.update(init_from=GPT2, steps=6, batch_size=2, sequence_length=64, sample_tokens=0)
    corpus, lm = gptjax.prepare(config), gptjax.load(GPT2)
    batch = TrainLoader(corpus, context_length=64, batch_size=2, seed=config.seed).batch(1)
    windows = [Window([*x, y[-1]], 64) for x, y in zip(batch[0], batch[1], strict=True)]
    own = -score_groups(lm.model, lm.params, [windows])[0].log_probs.mean()
    before = lm.evaluate(corpus.path, window=64).loss
    gptjax.train(config, tmp_path / "run")
    logged = metrics(tmp_path / "run")
    assert logged[0]["loss"] == pytest.approx(own, abs=1e-3) and logged[-1]["val_loss"] < before - 0.2


def test_gpt2s_activations_maps_and_gradients_equal_those_of_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    require_hub(GPT2)
    manual = {"gptjax": gptjax, "jax": jax, "jnp": jax.numpy}
    exec(manual_code()[2], manual)
    lm, tokens, gradient = manual["lm"], np.asarray(manual["tokens"]), manual["gradient"]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(GPT2, attn_implementation="eager")
    last = []
    theirs.transformer.h[-1].register_forward_hook(lambda *call: last.append(call[2]))
    out = theirs(torch.tensor(tokens).long(), output_hidden_states=True, output_attentions=True)
    out.logits[0, -2, tokens[0, -1]].backward()

    def assert_equal(found, expected):
        expected = expected.detach().numpy()
        assert np.abs(found - expected).max() < 2e-4 * np.abs(expected).max()

    seen = lm.activations(tokens)
    for found, expected in zip(seen["residual_LBTD"], [*out.hidden_states[:-1], last[0]], strict=True):
        assert_equal(found, expected)  # Their last hidden state has been through the final norm.
    assert_equal(seen["attention_LBHTS"], torch.stack(out.attentions))
    assert_equal(gradient["token_embedding"], theirs.transformer.wte.weight.grad)
    for ours, block in zip(gradient["blocks"], theirs.transformer.h, strict=True):
        joined = np.hstack([ours["attention"][name]["kernel"] for name in ("query", "key", "value")])
        assert_equal(joined, block.attn.c_attn.weight.grad)
        assert_equal(ours["mlp"]["down"]["kernel"], block.mlp.c_proj.weight.grad)
        assert_equal(ours["mlp_norm"]["scale"], block.ln_2.weight.grad)
    assert manual["surer"].logits(tokens)[0, -2, tokens[0, -1]] > lm.logits(tokens)[0, -2, tokens[0, -1]]
