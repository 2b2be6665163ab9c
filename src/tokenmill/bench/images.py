"""`tokenmill bench images`: the time to the first token after a picture, beside transformers and llama.cpp."""

import importlib.util
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont

from ..decoding import SamplingParams
from ..engine import LLM
from ..engine.config import EngineConfig
from ..engine.setup import start
from .llama_cpp import existing, program_in
from .machine import describe_device

_SIZE = 800, 480
_QUESTIONS = "What does the sign say?", "What colour is the text?"
_PROMPT_TIME = re.compile(r"prompt eval time = +([\d.]+) ms")
_ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0)

Timer = Callable[[Path], float]  # takes a picture's file, and returns seconds


def _draw(file: Path, number: int) -> None:
    """A gradient lies behind the text, so that no two tiles are alike."""
    picture = Image.merge(
        "RGB", [Image.radial_gradient("L"), Image.linear_gradient("L"), Image.new("L", (256, 256), 200)]
    )
    picture = picture.resize(_SIZE)
    ImageDraw.Draw(picture).text(
        (_SIZE[0] / 2, _SIZE[1] / 2), f"Exit {number}", "black", ImageFont.load_default(150), "mm"
    )
    picture.save(file)


def _asking(file: Path, question: str = _QUESTIONS[0]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image", "path": str(file)}, {"type": "text", "text": question}]}]


def _timed(work: Callable[[Path], object]) -> Timer:
    def timer(file: Path) -> float:
        began = time.perf_counter()
        work(file)
        return time.perf_counter() - began

    return timer


def _transformers(model: str) -> Timer:
    import transformers

    processor: Any = transformers.AutoProcessor.from_pretrained(model)
    peer: Any = transformers.AutoModelForImageTextToText.from_pretrained(
        model, dtype=torch.float32, use_safetensors=True
    )

    def first_token(file: Path) -> None:
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        peer.generate(**processor.apply_chat_template(_asking(file), **options), max_new_tokens=1, do_sample=False)

    return _timed(first_token)


def _llama_cpp(folder: Path, model: str, threads: int) -> Timer:
    """The peer reports its own time, which leaves out loading the model and reading the picture."""
    name = f"{Path(model).name}-F16.gguf"
    command: list[str | Path] = [program_in(folder, "llama-mtmd-cli"), "-m", existing(folder / name)]
    command += ["--mmproj", existing(folder / f"mmproj-{name}")]
    options = ["-p", _QUESTIONS[0], "-n", "1", "-t", str(threads), "--perf", "-lv", "4"]

    def timer(file: Path) -> float:
        done = subprocess.run([*command, *options, "--image", file], capture_output=True, text=True, errors="replace")
        if (found := _PROMPT_TIME.search(done.stderr)) is None:
            raise RuntimeError(f"llama-mtmd-cli reported no time: {done.stderr[-300:]}")
        return float(found[1]) / 1000

    return timer


def measure(model: str, config: EngineConfig, llama_cpp: Path | None, rounds: int) -> dict[str, Any]:
    """Each round has a new picture, so that none is cached. Every engine sees it at the checkpoint's own resolution."""
    loaded = start(model, config, progress=True)
    torch.set_num_threads(loaded.threads)
    llm = LLM(loaded)
    timers = {
        "tokenmill": _timed(lambda file: llm.chat(_asking(file), _ONE_TOKEN)),
        "second question": _timed(lambda file: llm.chat(_asking(file, _QUESTIONS[1]), _ONE_TOKEN)),
    }
    if importlib.util.find_spec("transformers"):
        timers["transformers"] = _transformers(model)
    if llama_cpp:
        timers["llama.cpp"] = _llama_cpp(llama_cpp, model, loaded.threads)
    with tempfile.TemporaryDirectory() as scratch:
        Image.new("RGB", (_SIZE[0], 8)).save(file := Path(scratch, "picture.png"))
        for name in timers.keys() - {"llama.cpp"}:  # which warms itself up
            timers[name](file)
        runs = []
        for number in range(rounds):
            _draw(file, number)
            runs.append({name: timer(file) for name, timer in timers.items()})
        tokens = len(loaded.chat.encode(_asking(file)))
    return {
        "model": model,
        **describe_device(loaded.device, loaded.threads),
        "rounds": rounds,
        "prompt_tokens": tokens,
        "seconds": {name: median(run[name] for run in runs) for name in timers},
        "share_of_peers_time": {name: median(run["tokenmill"] / run[name] for run in runs) for name in [*timers][2:]},
    }
