"""Which tokenizers tell all of a text."""

import io

import pytest
import sentencepiece
from tokenizers import ByteLevelBPETokenizer, Tokenizer, models, normalizers, pre_tokenizers

from gptjax.data.tokenizers.kinds import HuggingFaceTokenizer, SentencePieceTokenizer

pytestmark = pytest.mark.one_version
TEXT = ["the cat sat on a mat", "and ran off"] * 5


@pytest.mark.parametrize(
    ("changes", "lossless"),
    [
        ({}, True),
        ({"byte_fallback": False, "vocab_size": 20}, False),
        ({"normalization_rule_name": "nmt_nfkc"}, False),
        ({"remove_extra_whitespaces": True}, False),
    ],
)
def test_sentencepiece(changes, lossless):
    llama = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    options, model = llama | {"model_type": "bpe", "vocab_size": 280, "minloglevel": 2} | changes, io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXT), model_writer=model, **options)
    assert SentencePieceTokenizer(model.getvalue()).lossless is lossless


@pytest.mark.parametrize(
    ("normalizer", "lossless"),
    [(None, True), (normalizers.NFC(), True), (normalizers.NFKC(), False), (normalizers.Lowercase(), False)],
)
def test_byte_level(normalizer, lossless):
    backend = ByteLevelBPETokenizer(add_prefix_space=True)
    backend.train_from_iterator(TEXT, vocab_size=270, show_progress=False)
    if normalizer:
        backend.normalizer = normalizer
    assert HuggingFaceTokenizer(backend.to_str().encode(), None).lossless is lossless


@pytest.mark.parametrize("unknown", ["<unk>", "absent"])
def test_whole_words(unknown):
    backend = Tokenizer(models.WordLevel({"<unk>": 0, "cat": 1}, unk_token=unknown))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    assert not HuggingFaceTokenizer(backend.to_str().encode(), None).lossless
