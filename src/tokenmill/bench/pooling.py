"""`tokenmill bench pooling`: the rate of an embedding model on texts of mixed length, beside sentence-transformers."""

import importlib.util
import random
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from ..engine import LLM
from ..engine.config import EngineConfig
from ..engine.pooling_inputs import embedding_prompts
from ..engine.setup import start
from .machine import describe_device
from .model import reference_text

_WORDS = 3, 200  # in a text. Lengths are log-uniform, so that they range from queries to passages


def _texts(count: int, draw: random.Random) -> list[str]:
    words = reference_text().split()
    sizes = (round(_WORDS[0] * (_WORDS[1] / _WORDS[0]) ** draw.random()) for _ in range(count))
    return [" ".join(words[(first := draw.randrange(len(words) - size)) : first + size]) for size in sizes]


def measure(model: str, config: EngineConfig, count: int, rounds: int) -> dict[str, Any]:
    """Both engines cut long texts at the model's limit. Each round has new texts, so that none is cached."""
    if importlib.util.find_spec("sentence_transformers") is None:
        raise ValueError("this benchmark needs the packages of tokenmill's extra [bench]")
    from sentence_transformers import SentenceTransformer

    loaded = start(model, config, progress=True)
    loaded.card.check_task("embed")
    torch.set_num_threads(loaded.threads)
    llm = LLM(loaded)
    peer = SentenceTransformer(model, device="cpu", model_kwargs={"dtype": torch.float32, "use_safetensors": True})
    engines: list[Callable[[list[str]], torch.Tensor]] = [
        lambda texts: llm.embed(texts, truncate=True),
        lambda texts: peer.encode(texts, convert_to_tensor=True),
    ]
    draw = random.Random(0)
    for embed in engines:
        embed(_texts(8, draw))
    runs = []
    cosines = []
    tokens = 0
    for _ in range(rounds):
        texts = _texts(count, draw)
        tokens += sum(len(one.token_ids) for one in embedding_prompts(loaded, texts, dimensions=None, truncate=True))
        rates = []
        vectors = []
        for embed in engines:
            began = time.perf_counter()
            vectors.append(embed(texts))
            rates.append(count / (time.perf_counter() - began))
        runs.append(rates)
        cosines.append(torch.cosine_similarity(vectors[0], vectors[1]).min().item())
    return {
        "model": model,
        "precision": config.quant or "unquantised",
        **describe_device(loaded.device, loaded.threads),
        "rounds": rounds,
        "mean_tokens": tokens / (rounds * count),
        "texts_per_second": median(ours for ours, _ in runs),
        "peer_texts_per_second": median(theirs for _, theirs in runs),
        "tokenmill_ratio": median(ours / theirs for ours, theirs in runs),
        "least_cosine": min(cosines),
    }
