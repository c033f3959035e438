"""Small tokenizers and models in Hugging Face folders, laid out as their makers' tools leave them."""

import io
import json

import sentencepiece
import tokenizers
from small_models import LLAMA, stored_model

from gptjax.data import load_tokenizer
from gptjax.storage.models import export_model

NOTES = [f"Note {number} ends here, quickly." for number in range(100)]
TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"


def write(folder, files):
    """Bytes and text as they are, and anything else as JSON."""
    for name, content in files.items():
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def byte_level(specials, start=None, dropout=None):
    """The special tokens have the first ids."""
    library = tokenizers.ByteLevelBPETokenizer(dropout=dropout)
    library.train_from_iterator(NOTES, vocab_size=272, special_tokens=specials, show_progress=False)
    if start:
        marks = [(start, specials.index(start))]
        library.post_processor = tokenizers.processors.TemplateProcessing(f"{start} $A", special_tokens=marks)
    return library


def latin():
    """A SentencePiece model of 48 tokens, which knows only the characters of `NOTES`."""
    proto = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 48, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(NOTES), model_writer=proto, **options)
    return proto.getvalue()


def with_weights(folder, files):
    """A random Llama with these files for its tokenizer."""
    tokenizer = load_tokenizer(write(folder.with_name(f"{folder.name}-tokenizer"), files))
    export_model(stored_model(LLAMA, tokenizer, num_layers=1), folder, "hf")
    for path in [path for path in folder.glob("*.*") if path.name not in ("config.json", "model.safetensors")]:
        path.unlink()
    config = json.loads((folder / "config.json").read_text()) | {"bos_token_id": 1, "eos_token_id": 2}
    return write(folder, files | {"config.json": config})


def chat_files():
    """Those of a model with a start token, a padding token, two end tokens, and templates."""
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return {
        "tokenizer.json": byte_level(["<pad>", "<s>", "</s>", "<|turn|>"], start="<s>").to_str(),
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "padding_side": "left", **names},
        "chat_template.jinja": TEMPLATE,
        "additional_chat_templates/tools.jinja": "tools\n",
        "generation_config.json": {"eos_token_id": [2, 3], "pad_token_id": 0, "do_sample": True, "temperature": 0.6},
    }


def added_files():
    """Those of an older model, whose end token and another were added to its SentencePiece model."""
    return {
        "tokenizer.model": latin(),
        "added_tokens.json": {"<|user|>": 49, "<|stop|>": 48},
        "tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer", "eos_token": "<|stop|>", "add_bos_token": True},
    }
