from ..engine.conftest import folder, tiny
from ..gguf.conftest import contents, llama

__all__ = ["contents", "folder", "llama", "tiny"]
