"""Language models of the Llama family, from Hugging Face or GGUF files."""

from gaia.models.language_model import LanguageModel, Text, load
from gaia.models.sampling import Sampling

__all__ = ["LanguageModel", "Sampling", "Text", "load"]
