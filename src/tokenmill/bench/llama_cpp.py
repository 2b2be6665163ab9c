"""llama.cpp, or a fork of it such as ik_llama.cpp, as a contender."""

import itertools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from ..checkpoints.gguf import Gguf, part_names
from ..checkpoints.names import precision_in
from .workloads import Workload

# The row of figures in the table of llama-batched-bench, up to its eighth column: the speed of decoding.
_BATCHED_ROW = re.compile(r"^\|(?: *[\d.]+ \|){7} *([\d.]+) \|", re.MULTILINE)
_SPEED = re.compile(r'"avg_ts": ([\d.]+)')
_PERPLEXITY = re.compile(r"Final estimate: PPL.* = ([\d.]+)")
_LONG_PROMPT = 2048  # tokens. A run to warm up would double the time of so many, and gain the peer nothing


class Switches(NamedTuple):
    """The peers' settings. None tries both."""

    flash_attention: bool | None = None
    repack: bool | None = None  # only ik_llama.cpp has it


def existing(file: Path) -> Path:
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing; docs/performance.md says how to set up llama.cpp")
    return file


def program_in(folder: Path, name: str) -> Path:
    return existing(folder / "build" / "bin" / name)


def llama_cpp_file(folder: Path, model: str, quant: str | None, gguf: Path | None) -> Path:
    """Returns the file that llama.cpp will run: our own GGUF, or else the one in `folder` most like our weights."""
    precision = {None: "BF16", "q4_0": "Q4_0"}.get(quant, "Q8_0")
    file = gguf.with_name(part_names(gguf.name)[0]) if gguf else folder / f"{Path(model).name}-{precision}.gguf"
    return file if gguf else existing(file)  # LLM fetches a GGUF model


def precision_in_name(file: Path) -> str:
    return precision_in(file.name) or "GGUF"


class LlamaCpp:
    """Runs the peer's own benchmark programs.

    Flash attention is the default, but on a CPU it can halve the speed of deep decoding, and ik_llama.cpp's run-time
    repacking trades prefill for decoding. So every round tries all settings that are left open, and counts the fastest.
    Choosing once would let one disturbed run hold the peer to a slower one in all rounds.
    """

    def __init__(self, folder: Path, file: Path, threads: int, streamed: float, switches: Switches) -> None:
        """Takes the peer's folder, the model's file, and the share of the weights that a token reads."""
        self.precision = precision_in_name(file)
        self._folder = folder.absolute()
        self._file = file.absolute()
        self._common = ["-m", str(self._file), "-t", str(threads)]
        self._is_ik = "--run-time-repack" in self._run("llama-bench", "--help")
        flash, repack = ((True, False) if one is None else (one,) for one in switches)
        self._settings = list(itertools.product(map(int, flash), repack if self._is_ik else (False,)))
        self.name = "ik_llama.cpp" if self._is_ik else "llama.cpp"
        self.weight_bytes = int(streamed * sum(file.with_name(name).stat().st_size for name in part_names(file.name)))

    def _run(self, program: str, *arguments: object) -> str:
        command = [str(program_in(self._folder, program)), *self._common, *map(str, arguments)]
        with tempfile.TemporaryDirectory() as scratch:  # ik_llama.cpp leaves a log in its working directory
            done = subprocess.run(
                command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL, cwd=scratch
            )
        if done.returncode:
            raise OSError(f"{program} failed: {done.stderr.strip()[-300:]}")
        return f"{done.stdout}\n{done.stderr}"

    def _figure(self, pattern: re.Pattern[str], program: str, *arguments: object) -> float:
        if not (found := pattern.search(self._run(program, *arguments))):
            raise OSError(f"{program} printed no result")
        return float(found[1])

    def speed(self, workload: Workload) -> float:
        run = self._batched_speed if workload.sequences > 1 else self._single_speed
        return max(run(workload, flash, repack) for flash, repack in self._settings)

    def _batched_speed(self, workload: Workload, flash: int, repack: bool) -> float:
        context = workload.sequences * max(workload.prompt + workload.steps, 256)
        switches = ["-rtr"] * repack
        if workload.shared:  # the prompt is held once, in a cache that all sequences use
            context = 2 * workload.cached_tokens
            switches += ["-pps"] if self._is_ik else ["-pps", "-kvu"]
        sizes = "-npl", workload.sequences, "-npp", workload.prompt, "-ntg", workload.steps, "-c", context
        return self._figure(_BATCHED_ROW, "llama-batched-bench", *sizes, "-fa", flash, *switches)

    def _single_speed(self, workload: Workload, flash: int, repack: bool) -> float:
        sizes: list[object]
        if not workload.steps:
            sizes = ["-p", workload.prompt, "-n", 0]
            if workload.prompt >= _LONG_PROMPT:
                sizes += ["-w", 0] if self._is_ik else ["--no-warmup"]
        elif self._is_ik:
            sizes = ["-p", 0, "-n", 0, "-gp", f"{workload.prompt},{workload.steps}"]
        else:
            sizes = ["-p", 0, "-d", workload.prompt, "-n", workload.steps]
        return self._figure(_SPEED, "llama-bench", *sizes, "-fa", flash, *["-rtr", 1] * repack, "-r", 1, "-o", "json")

    def perplexity(self, text: str, tokens: list[int]) -> float:
        splitting = Gguf(self._file).vocabulary.splitting
        same_tokens = "--no-escape", "--override-kv", f"tokenizer.ggml.pre=str:{splitting}"
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "text")
            file.write_text(text, "utf-8")
            window = "-c", len(tokens), "--chunks", 1
            return self._figure(_PERPLEXITY, "llama-perplexity", "-f", file, *window, *same_tokens)
