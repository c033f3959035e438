"""The object that `gptjax.load` returns."""

import copy
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from gptjax.data.tokenizers.chat import Message, checked
from gptjax.data.tokenizers.conventions import SAMPLING_KEYS
from gptjax.inference import evaluation, function, probes, scoring
from gptjax.inference.continuation import Continuation, pieces
from gptjax.inference.conversation import Conversation
from gptjax.inference.decoding import LONGEST_BURST, Decoder
from gptjax.inference.options import as_texts, check_options
from gptjax.inference.sampling import Sampler
from gptjax.model import Execution, Model, Params, build_model, count_parameters
from gptjax.storage.models import Export, export_model, open_model
from gptjax.storage.stored import StoredModel, read_from
from gptjax.system import console
from gptjax.system.errors import Error, require, require_choice, require_count
from gptjax.system.files import PathLike

MOST_SHOTS = 10_000


def load(
    model: PathLike, *, checkpoint: str | int = "latest", quantize: str | None = None, dtype: str = "float32"
) -> "LanguageModel":
    """A work directory, an export, a Hugging Face folder or a Hub name, on one device.

    `checkpoint` is `latest`, `best` or a step of a work directory, which may also be named as `RUN@STEP`.
    `quantize="int8"` rounds each matrix as it is read.
    `dtype="bfloat16"` is the type of the activations, the cache and, unless the model is int8, the weights.
    """
    name = getattr(dtype, "__name__", str(dtype))  # Also of jnp.bfloat16, or of an array's dtype.
    require_choice("dtype", name, ["float32", "bfloat16"])
    return LanguageModel(open_model(model, checkpoint).quantized(quantize), name)


class LanguageModel:
    def __init__(self, stored: StoredModel, dtype: str = "float32") -> None:
        self.config, self.tokenizer, self.quantization = stored.config, stored.tokenizer, stored.quantization
        self.dtype, self._weight_dtype = dtype, "float32" if stored.quantization else dtype
        self.model = build_model(stored.config, Execution(dtype, platform=jax.default_backend()))
        self.params = stored.read_layers(self._weight_dtype)
        self._start_id, self.measure, self._lora = stored.start_id, stored.measure, stored.lora

    def __repr__(self) -> str:
        computing = "" if self.dtype == self._weight_dtype else f", computing in {self.dtype}"
        return f"<LanguageModel of {self.parameters:,} parameters in {self.quantization or self.dtype}{computing}>"

    @functools.cached_property
    def parameters(self) -> int:
        return count_parameters(self.model.specs())

    @property
    def window(self) -> int:
        """The tokens that it sees at once when it scores: its run's `train.sequence_length`, or else its context."""
        return min(self.measure.window if self.measure else sys.maxsize, self.config.context_length)

    @property
    def start_tokens(self) -> list[int]:
        """What goes before every prompt: a start token if the model was trained with one, as Llama was."""
        return [] if self._start_id is None else [self._start_id]

    @property
    def sampling_advice(self) -> dict[str, Any]:
        """The sampling settings in the model's generation config. `generate` applies only those that it is given."""
        generation = self.tokenizer.conventions.generation
        return {key: generation[key] for key in SAMPLING_KEYS if generation.get(key) is not None}

    @functools.cached_property
    def opening_token(self) -> int:
        """What a text's first token is predicted from: the start or end token, else a line break, else token 0."""
        for token in (self._start_id, self.tokenizer.eos_id):
            if token is not None:
                return token
        try:
            return (self.tokenizer.encode("\n") or [0])[-1]
        except Error:
            return 0

    @functools.cached_property
    def causal_model(self) -> Model:
        """`model`, checked: an extension may look ahead, and would then score a token by reading it."""
        probes.require_causal(self.model, self.params)
        return self.model

    @functools.cached_property
    def _decoding_model(self) -> Model:
        probes.require_decodable(self.causal_model, self.params)
        return self.causal_model

    @overload
    def generate(self, prompt: str = "", max_new_tokens: int = 100, **options: Any) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[str], max_new_tokens: int = 100, **options: Any) -> list[str]: ...

    def generate(
        self,
        prompt: str | Sequence[str] = "",
        max_new_tokens: int = 100,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float = 1.0,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        batch_size: int = 8,
        **unknown: Any,
    ) -> str | list[str]:
        """The continuation of a prompt, or of each in a list, up to an end token or a `stop` string.

        Temperature 0 is greedy. Without a seed, each call draws afresh.
        """
        require(not unknown, f"generate has no option {', '.join(unknown)}.")
        require_count("batch_size", batch_size)
        sampler, stops = check_options(max_new_tokens, temperature, top_k, top_p, stop, seed, repetition_penalty)
        prompts = list(map(functools.cache(self._encode_prompt), as_texts(prompt)))
        texts, burst = [""] * len(prompts), 4 if stops else LONGEST_BURST
        for first in range(0, len(prompts), batch_size):
            batch = prompts[first : first + batch_size]
            for row, piece in self._continue(batch, max_new_tokens, sampler, stops, first, burst):
                texts[first + row] += piece
        return texts[0] if isinstance(prompt, str) else texts

    def stream(
        self,
        prompt: str = "",
        max_new_tokens: int = 100,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float = 1.0,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """What `generate` returns, in pieces as they are made."""
        require(isinstance(prompt, str), "stream takes one prompt, as text. For several, use generate.")
        sampler, stops = check_options(max_new_tokens, temperature, top_k, top_p, stop, seed, repetition_penalty)
        made = self._continue([self._encode_prompt(prompt)], max_new_tokens, sampler, stops, 0, burst=1)
        return (piece for _, piece in made if piece)

    def chat(self, messages: Sequence[Message], max_new_tokens: int = 512, **options: Any) -> str:
        """The reply to messages such as `{"role": "user", "content": "Hello"}`.

        The options are those of `stream`, with a temperature of 0.2 unless one is given.
        """
        conversation = self.conversation()
        reply = "".join(conversation.stream(checked(messages), max_new_tokens, **options))
        if conversation.cut == "context":
            console.warn(f"the reply was cut where the model's context of {self.config.context_length:,} tokens ends.")
        return reply

    def conversation(self, system: str | None = None) -> Conversation:
        """A new one, which streams its replies, and keeps its messages and its cache between turns."""
        return Conversation(self._decoding_model, self.params, self.tokenizer, system)

    def score(self, texts: str | Sequence[str], *, first: bool = False, window: int | None = None) -> Any:
        """For each text, the log-probability of each token after the first. Past `window` tokens, it slides.

        A text follows `start_tokens`. With `first`, its first token is scored too, as what follows `opening_token`.
        """
        width, opening = evaluation.checked_window(self, window), [self.opening_token] if first else self.start_tokens
        encoded = [opening + self.tokenizer.encode(text) for text in as_texts(texts)]
        unscored = len(opening) + (not first)
        groups = [list(scoring.sliding_windows(tokens, unscored, width, max(1, width // 2))) for tokens in encoded]
        results = [scores.log_probs for scores in scoring.score_groups(self.causal_model, self.params, groups)]
        return results[0] if isinstance(texts, str) else results

    def logits(self, tokens_BT: Any) -> np.ndarray:
        """Float32 `[B, T, vocab_size]`."""
        return scoring.all_logits(self.model, self.params, function.checked_tokens(self.config, tokens_BT))

    def apply(self, params: Params, tokens_BT: Any) -> jax.Array:
        """Float32 logits as a pure function of weights like `self.params`, for `jit`, `grad`, `jvp` and `vmap`."""
        params = function.checked_params(params, self.params)
        return function.logits(self.model, params, function.checked_tokens(self.config, tokens_BT))

    def with_params(self, params: Params) -> "LanguageModel":
        """A new model with a copy of these weights. This one stays as it is."""
        new = copy.copy(self)
        new._lora = None
        for name in ("causal_model", "_decoding_model"):  # They were checked with the old weights.
            vars(new).pop(name, None)
        params = function.checked_params(params, self.params)
        new.params = jax.tree.map(lambda w, old: jnp.array(w, old.dtype), params, self.params)
        return new

    def activations(self, tokens_BT: Any) -> dict[str, Any]:
        """`residual_LBTD`, the first block's input and then each block's output, and the maps `attention_LBHTS`.

        The maps are None if an extension's attention makes its own, or the block has none.
        """
        tokens_BT = function.checked_tokens(self.config, tokens_BT)
        return jax.device_get(function.activations(self.model, self.params, tokens_BT))

    def read_out(self, x_D: Any) -> np.ndarray:
        """The logits that the final norm and the head make of any vectors of the residual stream."""
        return np.asarray(function.read_out(self.model, self.params, jnp.asarray(x_D)))

    def evaluate(
        self,
        source: PathLike,
        *,
        limit: int | None = None,
        window: int | None = None,
        stride: int | None = None,
        text_field: str | None = None,
        document_masks: bool | None = None,
        dtype: str | None = None,
        **reading: Any,
    ) -> evaluation.Evaluation:
        """Loss, perplexity and bits per byte on any source of text, or on `limit` tokens of it.

        The model sees `window` tokens at a time, and moves on by `stride`: by default, a whole window. Prepared data
        is scored as the model's run validated, in all that is not given here. `dtype` is that of the arithmetic.
        `reading` takes the `data` settings that say how files are read, such as `prompt_field` or `encoding`. Of
        pairs, only the answers are scored.
        """
        data = evaluation.source_settings(source, {"text_field": text_field, **reading})
        return evaluation.evaluate(self, data, limit, window, stride, document_masks, dtype)

    def evaluate_tasks(
        self,
        tasks: PathLike | Sequence[PathLike],
        *,
        limit: int | None = None,
        num_fewshot: int | None = None,
        window: int | None = None,
    ) -> dict[str, dict[str, Any]]:
        """Each task's metrics from lm-evaluation-harness. A task is a name there, or the path of a YAML file."""
        names = [os.fspath(task) for task in ([tasks] if isinstance(tasks, str | os.PathLike) else tasks)]
        require(names, "No task is named. Give a name such as lambada_openai, or a YAML file.")
        evaluation.require_limit(limit)
        require_count("num_fewshot", num_fewshot or 0, least=0)
        require((num_fewshot or 0) <= MOST_SHOTS, f"num_fewshot must be at most {MOST_SHOTS:,}.")
        require_harness()
        from gptjax.inference.harness import run_tasks

        return run_tasks(self, names, limit, num_fewshot, window)

    def quantize(self, quantization: str = "int8") -> "LanguageModel":
        """A new model with int8 matrices. This one stays as it is."""
        stored = self._stored('Give quantize="int8" to gptjax.load, which rounds the originals once.')
        return LanguageModel(stored.quantized(quantization), self.dtype)

    def export(self, folder: PathLike, format: str = "gptjax", *, quantize: str | None = None) -> Export:
        """Writes a new folder for `gptjax.load`, transformers (`hf`) or `peft`; or one file for llama.cpp (`gguf`)."""
        stored = self._stored("To export the originals, load the model without dtype.")
        return export_model(stored, folder, format, quantize)

    def _stored(self, otherwise: str) -> StoredModel:
        require(self._weight_dtype == "float32", f"These weights were rounded to {self.dtype} on loading. {otherwise}")
        read = functools.partial(read_from, self.params)
        origin: Any = {"measure": self.measure, "lora": self._lora}
        return StoredModel(self.config, self.tokenizer, read, self.quantization, self._start_id, **origin)

    def _encode_prompt(self, text: str) -> list[int]:
        tokens, context = self.start_tokens + self.tokenizer.encode(text), self.config.context_length
        if len(tokens) > context:
            console.warn(f"the prompt has {len(tokens):,} tokens, and the model sees only the last {context:,}.")
        return tokens or [self.opening_token]

    def _continue(
        self, prompts: list[list[int]], limit: int, sampler: Sampler, stops: list[str], first: int, burst: int
    ) -> Iterator[tuple[int, str]]:
        decoder = Decoder(self._decoding_model, self.params, prompts, int(limit), self.tokenizer.end_ids)
        continuations = [Continuation(self.tokenizer, prompt, stops) for prompt in prompts]
        yield from pieces(decoder, continuations, sampler, first, burst)


def require_harness() -> None:
    require(
        importlib.util.find_spec("lm_eval"),
        f'Tasks need lm-evaluation-harness. Run: {sys.executable} -m pip install "lm_eval>=0.4.13,<0.5"',
    )
