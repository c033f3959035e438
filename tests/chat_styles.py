"""Small chat templates in the styles of real models, and tokenizers for them."""

import json

import tokenizers
from lenders import write

from gptjax.data import load_tokenizer

STYLES = {
    "chatml": """\
{% if messages[0].role != 'system' %}{{ '<|open|>system\nBe kind.<|close|>\n' }}{% endif %}
{% for m in messages %}
    {% generation %}{{ '<|open|>' + m.role + '\n' + m.content + '<|close|>\n' }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}{{ '<|open|>assistant\n' }}{% endif %}""",
    "llama": """\
{{ bos_token }}{{ '<|open|>system<|body|>\n\nDay ' + strftime_now('%d %b %Y') + '<|close|>' -}}
{% for m in messages %}{{ '<|open|>' ~ m['role'] ~ '<|body|>\n\n' ~ m['content'] | trim ~ '<|close|>' }}{% endfor %}
{% if add_generation_prompt %}{{ '<|open|>assistant<|body|>\n\n' }}{% endif %}""",
    # Its markers are plain text, and the system's message moves into the last question.
    "mistral": """\
{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}{{ bos_token -}}
{% for m in turns %}
    {% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Roles must take turns') }}{% endif %}
    {% if m.role == 'assistant' %}{{ ' ' + m.content | trim + eos_token }}{% continue %}{% endif %}
    {% set lead = messages[0].content + '\n\n' if messages[0].role == 'system' and loop.revindex < 3 else '' %}
    {{- '[INST] ' + lead + m.content + ' [/INST]' -}}
{% endfor %}""",
    # Only the last reply keeps its reasoning, or gets an empty one.
    "qwen": """\
{% for m in messages %}
    {% set said = m.content %}
    {% if m.role == 'assistant' %}
        {% set parts = said.split('</think>') %}
        {% set said = parts[-1].lstrip('\n') %}
        {% set thought = parts[0].split('<think>')[-1].strip('\n') if parts[1:] else '' %}
        {% if loop.last %}{% set said = '<think>\n' + thought + '\n</think>\n\n' + said %}{% endif %}
    {% endif %}
    {{- '<|open|>' + m.role + '\n' + said + '<|close|>\n' -}}
{% endfor %}
{% if add_generation_prompt %}{{ '<|open|>assistant\n' }}{% endif %}""",
    # It builds its markers, which are added but not special.
    "built": """\
{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + ('</s>' if m.role == 'assistant' else '') }}{% endfor %}
{% if add_generation_prompt %}{{ '<|' + 'assistant|>' }}{% endif %}""",
}
SPECIAL = ["<s>", "</s>", "<|open|>", "<|body|>", "<|close|>"]
ADDED = ["<think>", "</think>", "<|user|>", "<|assistant|>", "<|system|>", "<b>"]
TEXTS = ["user\n\n Hello there, assistant.\n\n\nSystem: it is 4 [INST] <b> a < b | c"] * 9


def said(*contents, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    return [{"role": "system", "content": system}] * (system is not None) + turns


def style_files(style):
    """`style` is a name, or any other template. Line breaks merge, also across the end of a header."""
    library = tokenizers.ByteLevelBPETokenizer()
    library.train_from_iterator(TEXTS, vocab_size=300, special_tokens=SPECIAL, show_progress=False)
    library.add_tokens(ADDED)
    library.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    template = {"chat_template.jinja": STYLES.get(style, style)} if style else {}
    return {"tokenizer.json": library.to_str(), "tokenizer_config.json": settings, **template}


def styled(folder, style):
    return load_tokenizer(write(folder, style_files(style)))


def spelled(tokenizer, ids):
    """As text, with each special or added token between ⟦ and ⟧."""
    names = {number: name for name, number in tokenizer.named.items()} or {tokenizer.eos_id: "end"}
    return "".join(f"⟦{names[number]}⟧" if number in names else tokenizer.decode([number]) for number in ids)


def sums(count):
    """Distinct conversations, of one exchange or two."""
    return [said(f"{n}+1?", f"{n + 1}.", *["And 2?", f"It is {n + 2}."] * (n % 2)) for n in range(count)]


def save_chats(path, chats):
    """A list of turns becomes a record in OpenAI's form. Anything else is a record already."""
    path.write_text("".join(json.dumps({"messages": c} if isinstance(c, list) else c) + "\n" for c in chats))
    return path
