"""The samples that show what a run has learned."""

from collections.abc import Sequence

from gptjax.inference.language_model import load
from gptjax.system.errors import Error


def sample_run(workdir: str, prompts: Sequence[str], tokens: int, seed: int) -> list[tuple[str, str]]:
    """Each prompt with its continuation."""
    model = load(workdir)

    def encodable(prompt: str) -> bool:
        try:
            model.tokenizer.encode(prompt)
        except Error:
            return False
        return True

    # A config's prompts were chosen for its own corpus, and another may lack their characters.
    usable = list(filter(encodable, prompts)) or [""]
    return list(zip(usable, model.generate(usable, tokens, temperature=0.8, top_k=40, seed=seed), strict=True))
