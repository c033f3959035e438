"""The samples that show what a run has learned."""

from collections.abc import Sequence

from gptjax.data import Tokenizer
from gptjax.inference.language_model import LanguageModel, load
from gptjax.system.errors import Error


def sample_run(workdir: str, prompts: Sequence[str], tokens: int, seed: int) -> list[tuple[str, str]]:
    return sample(load(workdir), prompts, tokens, seed)


def sample(model: LanguageModel, prompts: Sequence[str], tokens: int, seed: int) -> list[tuple[str, str]]:
    """Each prompt with its continuation."""
    usable = usable_prompts(model.tokenizer, prompts)
    return list(zip(usable, model.generate(usable, tokens, temperature=0.8, top_k=40, seed=seed), strict=True))


def usable_prompts(tokenizer: Tokenizer, prompts: Sequence[str]) -> list[str]:
    """A config's prompts were chosen for its own corpus, and another may lack their characters."""

    def encodable(prompt: str) -> bool:
        try:
            tokenizer.encode(prompt)
        except Error:
            return False
        return True

    return list(filter(encodable, prompts)) or [""]
