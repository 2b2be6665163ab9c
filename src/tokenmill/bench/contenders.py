"""The contenders that run in this process."""

import json
import math
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ..decoding import SamplingParams
from ..engine import LLM
from ..engine.setup import Loaded
from ..runtime.devices import wait_for
from .workloads import Workload


class Tokenmill:
    """Our engine, timed through the public `stream`, so that scheduling, sampling and detokenising all count."""

    name = "tokenmill"

    def __init__(self, loaded: Loaded, precision: str, lora: str | None = None) -> None:
        self._lora = lora
        self._llm = LLM(loaded)
        self._vocab_size = loaded.vocab_size
        self.precision = precision
        self.weight_bytes = loaded.streamed_bytes

    def speed(self, workload: Workload) -> float:
        params = SamplingParams(max_tokens=workload.steps + 1, temperature=0, ignore_eos=True)
        prompts = workload.prompts(self._vocab_size)
        start = time.perf_counter()
        return workload.speed(start, [time.perf_counter() for _ in self._llm.stream(prompts, params, lora=self._lora)])

    def perplexity(self, text: str, tokens: list[int]) -> float:
        [out] = self._llm.generate([tokens], SamplingParams(max_tokens=0, prompt_logprobs=True), lora=self._lora)
        scores: Any = out.prompt_logprobs
        return math.exp(-fmean(scores[len(tokens) // 2 + 1 :]))


class Transformers:
    name = "transformers"

    def __init__(self, model: str, threads: int, device: torch.device) -> None:
        """Loads the model in float32 on a CPU, where that is fastest, and in its own precision on a GPU."""
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(threads)
        on_cpu = device.type == "cpu"
        dtype = torch.float32 if on_cpu else "auto"
        self.precision = "fp32" if on_cpu else "unquantised"
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, use_safetensors=True).to(device).eval()
        self._device = device
        self.weight_bytes = sum(m.weight.nbytes for m in self._model.modules() if isinstance(m, torch.nn.Linear))

    @torch.inference_mode()
    def speed(self, workload: Workload) -> float:
        start = time.perf_counter()
        out = self._model(
            torch.tensor(workload.prompts(self._model.config.vocab_size)).to(self._device), logits_to_keep=1
        )
        wait_for(self._device)
        start = time.perf_counter() if workload.steps else start
        cache = "cache" if "cache" in out else "past_key_values"  # by the version of transformers
        for _ in range(workload.steps):
            out = self._model(out.logits.argmax(-1), **{cache: out[cache]})
        wait_for(self._device)
        return workload.tokens / (time.perf_counter() - start)

    @torch.inference_mode()
    def perplexity(self, text: str, tokens: list[int]) -> float:
        ids = torch.tensor(tokens, device=self._device)
        half = len(tokens) // 2
        logits = self._model(ids[None], logits_to_keep=len(tokens) - half, use_cache=False).logits[0, :-1]
        return math.exp(torch.nn.functional.cross_entropy(logits.float(), ids[half + 1 :]))


class CTranslate2:
    """CTranslate2 with int8 weights and a scale for each row, as in w8a8."""

    name = "CTranslate2"
    precision = "int8"

    def __init__(self, model: str, threads: int) -> None:
        import ctranslate2

        with tempfile.TemporaryDirectory() as folder:
            ctranslate2.converters.TransformersConverter(model).convert(folder, quantization="int8", force=True)
            self._generator = ctranslate2.Generator(folder, compute_type="int8", intra_threads=threads)
            self._pieces = json.loads(Path(folder, "vocabulary.json").read_text("utf-8"))
            self.weight_bytes = Path(folder, "model.bin").stat().st_size

    def _token_strings(self, tokens: list[int]) -> list[str]:
        return [self._pieces[token] for token in tokens]

    def speed(self, workload: Workload) -> float:
        prompts = [self._token_strings(one) for one in workload.prompts(len(self._pieces))]
        length = workload.steps + 1
        start = time.perf_counter()
        arrivals = []
        self._generator.generate_batch(
            prompts,
            min_length=length,
            max_length=length,
            include_prompt_in_result=False,  # else the prompt is fed a token at a time
            callback=lambda _: arrivals.append(time.perf_counter()),
        )
        return workload.speed(start, arrivals)

    def perplexity(self, text: str, tokens: list[int]) -> float:
        [scored] = self._generator.score_batch([self._token_strings(tokens)], max_input_length=0)
        return math.exp(-fmean(scored.log_probs[len(tokens) // 2 :]))
