"""Generating text with a language model, as Optimum or onnxruntime-genai exports it."""

from rocfuse.generation.generator import Generation, Generator
from rocfuse.generation.sampling import Sampling

__all__ = ["Generation", "Generator", "Sampling"]
