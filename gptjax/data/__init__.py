"""From raw text to batches of tokens. Nothing here imports JAX."""

from gptjax.data.corpus import Corpus, is_sound, open_corpus
from gptjax.data.loader import Batch, TrainLoader, ValidationSet
from gptjax.data.preparation.account import explain
from gptjax.data.preparation.choice import existing_tokenizer, require_tokenizer
from gptjax.data.preparation.folders import is_prepared
from gptjax.data.preparation.passages import read_documents
from gptjax.data.preparation.prepare import prepare
from gptjax.data.preparation.val_sets import prepare_val_sets
from gptjax.data.tokenizers.kinds import Tokenizer
from gptjax.data.tokenizers.loading import load_tokenizer

__all__ = [
    "Batch",
    "Corpus",
    "Tokenizer",
    "TrainLoader",
    "ValidationSet",
    "existing_tokenizer",
    "explain",
    "is_prepared",
    "is_sound",
    "load_tokenizer",
    "open_corpus",
    "prepare",
    "prepare_val_sets",
    "read_documents",
    "require_tokenizer",
]
