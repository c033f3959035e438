"""A borrowed model behaves here as it does in transformers, and goes back unchanged."""

import json

import numpy as np
import pytest
from lenders import NOTES, TEMPLATE, added_files, byte_level, chat_files, with_weights, write
from small_models import CLASSIC, next_log_probs, stored_model

import gptjax
from gptjax.config import DataConfig
from gptjax.data import existing_tokenizer
from gptjax.data.preparation.choice import tokenizer_to_store
from gptjax.data.tokenizers.kinds import ByteTokenizer
from gptjax.main import main
from gptjax.storage.models import export_model, open_for_run, open_model


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return with_weights(tmp_path_factory.mktemp("lenders") / "chat", chat_files())


def read(folder, name):
    return json.loads((folder / name).read_text())


def besides_the_weights(folder):
    paths = (path for path in folder.rglob("*.*") if path.name not in ("config.json", "model.safetensors"))
    ids = {key: value for key, value in read(folder, "config.json").items() if key.endswith("_token_id")}
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}, ids


@pytest.mark.parametrize("files", [chat_files, added_files])
def test_a_models_files_come_back_through_our_format(tmp_path, files):
    original = with_weights(tmp_path / "original", files())
    export_model(open_model(export_model(open_model(original), tmp_path / "ours").path), tmp_path / "back", "hf")
    assert besides_the_weights(tmp_path / "back") == besides_the_weights(original)


def test_they_come_back_through_a_run_on_data_that_lacks_them(chat, train, tmp_path):
    bare = write(tmp_path / "bare", {"tokenizer.json": (chat / "tokenizer.json").read_bytes()})
    source = write(tmp_path, {"a.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in NOTES)}) / "a.jsonl"
    data = gptjax.data.prepare(DataConfig(str(source), tokenizer=str(bare), val_fraction=0.3), out=tmp_path / "data")
    train(tmp_path / "run", train__init_from=str(chat), train__steps=1, data__source=data.path)
    tuned = open_model(tmp_path / "run")
    export_model(tuned, tmp_path / "back", "hf")
    assert besides_the_weights(tmp_path / "back") == besides_the_weights(chat) and tuned.start_id == 1


def test_a_new_model_takes_the_template_but_not_the_lenders_way_to_generate(chat, tmp_path):
    ours = export_model(open_model(chat), tmp_path / "ours").path
    export_model(
        stored_model(CLASSIC, existing_tokenizer(DataConfig(tokenizer=ours)), start_id=1), tmp_path / "a", "hf"
    )
    settings = read(tmp_path / "a", "tokenizer_config.json")
    assert (settings["pad_token"], settings["split_special_tokens"]) == ("<pad>", False)
    assert (tmp_path / "a/chat_template.jinja").read_text() == TEMPLATE
    assert not (tmp_path / "a/generation_config.json").exists()


def test_data_that_was_prepared_for_a_model_lends_another_only_the_tokenizer(chat, tmp_path):
    data = DataConfig(str(write(tmp_path, {"a.txt": " ".join(NOTES)}) / "a.txt"))
    corpus = gptjax.data.prepare(data, out=tmp_path / "data", tokenizer=open_model(chat).tokenizer)
    conventions = tokenizer_to_store(DataConfig(corpus.path), corpus).conventions
    assert (conventions.chat_template, conventions.generation) == (TEMPLATE, {})


def test_the_end_token_that_a_run_teaches_is_one_at_which_transformers_stops(chat, tmp_path):
    export_model(open_for_run(chat, DataConfig(end_token="<pad>")), tmp_path, "hf")
    assert read(tmp_path, "generation_config.json")["eos_token_id"] == [2, 3, 0]
    assert read(tmp_path, "tokenizer_config.json")["eos_token"] == "<pad>"


def test_a_start_token_beside_an_exports_tokenizer_reaches_a_new_runs_data(tmp_path):
    export_model(stored_model(tokenizer=ByteTokenizer(), start_id=7), tmp_path)
    assert open_model(tmp_path).tokenizer.fingerprint == ByteTokenizer().fingerprint
    starts = [open_for_run(tmp_path, DataConfig(reading_rules=rules)).tokenizer.start_id for rules in (1, 2)]
    assert starts == [None, 7]


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_any_end_token_ends_a_sample(tmp_path, file):
    folder = with_weights(tmp_path / "a", {"tokenizer.json": byte_level(["<pad>", "<s>", "</s>"], "<s>").to_str()})
    lm = gptjax.load(folder)
    tokens = [1, *lm.tokenizer.encode("Note")]
    for _ in range(3):
        tokens.append(int(next_log_probs(lm, tokens)[-1].argmax()))
    assert tokens[-1] not in (2, *tokens[-3:-1])
    write(folder, {file: (read(folder, file) if file == "config.json" else {}) | {"eos_token_id": [2, tokens[-1]]}})
    expected = lm.tokenizer.decode(tokens[-3:-1])
    assert gptjax.load(folder).generate("Note", 9, temperature=0) == expected != lm.generate("Note", 9, temperature=0)


def test_scores_follow_the_start_token(chat):
    lm = gptjax.load(chat)
    tokens = [1, *lm.tokenizer.encode(NOTES[3])]
    expected = next_log_probs(lm, tokens)[np.arange(len(tokens) - 1), tokens[1:]]
    np.testing.assert_allclose(lm.score(NOTES[3], first=True), expected, atol=1e-4)
    np.testing.assert_allclose(lm.score(NOTES[3]), expected[1:], atol=1e-4)
    assert [len(scores) for scores in lm.score(["", "N"])] == [0, 0]


def test_a_generation_configs_sampling_is_named_and_not_applied(chat, capsys):
    main(["sample", f"--model={chat}", "--prompt=Note", "--seed=1", "--max_new_tokens=9", "--json"])
    out, err = capsys.readouterr()
    plain, advised = (gptjax.load(chat).generate("Note", 9, seed=1, temperature=each) for each in (1, 0.6))
    assert json.loads(out)["text"] == plain != advised and "do_sample=True, temperature=0.6" in err


def test_an_export_has_what_llama_cpps_converter_reads(tmp_path):
    source = write(tmp_path, {"a.txt": " ".join(NOTES)}) / "a.txt"
    tokenizer = gptjax.data.prepare(DataConfig(str(source), vocab_size=300), out=tmp_path / "data").tokenizer
    export_model(stored_model(CLASSIC, tokenizer), tmp_path / "a", "hf")
    settings = read(tmp_path / "a", "tokenizer_config.json")
    assert read(tmp_path / "a", "config.json")["n_ctx"] == CLASSIC.context_length
    assert (tmp_path / "a/tokenizer.model").read_bytes() == tokenizer.proto
    assert (settings["add_prefix_space"], settings["add_bos_token"]) == (False, False)
