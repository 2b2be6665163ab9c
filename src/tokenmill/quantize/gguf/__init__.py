"""Writes a quantised model as a GGUF file that llama.cpp runs. Importing this imports the `gguf` package."""

from .output import FromGguf, FromSafetensors

__all__ = ["FromGguf", "FromSafetensors"]
