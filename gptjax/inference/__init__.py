"""Using a trained model: sampling, chat, scoring, evaluation, int8 and export."""

from gptjax.inference.language_model import LanguageModel, load

__all__ = ["LanguageModel", "load"]
