"""llama.cpp as a contender."""

import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from ..checkpoints.gguf import Gguf, part_names
from .workloads import Workload


def llama_cpp_file(folder: Path, model: str, quant: str | None, gguf: Path | None) -> Path:
    """Returns the file that llama.cpp will run: our own GGUF, or else the one in `folder` most like our weights."""
    precision = {None: "BF16", "q4_0": "Q4_0"}.get(quant, "Q8_0")
    file = gguf.with_name(part_names(gguf.name)[0]) if gguf else folder / f"{Path(model).name}-{precision}.gguf"
    for needed in (folder / "build" / "bin" / "llama-bench", *([] if gguf else [file])):  # LLM fetches a GGUF model
        if not needed.is_file():
            raise FileNotFoundError(f"{needed} is missing; docs/performance.md says how to set up llama.cpp")
    return file


def precision_in_name(file: Path) -> str:
    named = re.findall(r"(?<![^-._])(?:BF16|F16|F32|[IT]?Q\d(?:_[0-9A-Z]+)+|[MN][XV]FP4)(?![^-.])", file.name.upper())
    return named[-1] if named else "GGUF"


class LlamaCpp:
    """Runs llama.cpp's own benchmark programs.

    Its flash attention is the default, but on a CPU it can halve the speed of deep decoding. So every round tries both
    settings and counts the faster. Choosing once would let one disturbed run hold it to the slower in all rounds.
    """

    name = "llama.cpp"

    def __init__(self, folder: Path, file: Path, threads: int, streamed: float) -> None:
        """Takes llama.cpp's folder, the model's file, and the share of the weights that a token reads."""
        self.precision = precision_in_name(file)
        self._programs = folder / "build" / "bin"
        self._file = file
        self._common = ["-m", str(file), "-t", str(threads)]
        self.weight_bytes = int(streamed * sum(file.with_name(name).stat().st_size for name in part_names(file.name)))

    def _run(self, program: str, *arguments: object) -> str:
        command = [str(self._programs / program), *self._common, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        if done.returncode:
            raise OSError(f"{program} failed: {done.stderr.strip()[-300:]}")
        return done.stdout + done.stderr

    def _report(self, program: str, *arguments: object) -> Any:
        printed = re.search(r"^\{.*\}$", self._run(program, *arguments), re.MULTILINE)
        if not printed:
            raise OSError(f"{program} printed no result")
        return json.loads(printed[0])

    def speed(self, workload: Workload) -> float:
        return max(self._speed(workload, flash) for flash in ("on", "off"))

    def _speed(self, workload: Workload, flash: str) -> float:
        _, sequences, prompt, steps = workload
        if sequences > 1:
            sizes = "-npl", sequences, "-npp", prompt, "-ntg", steps, "-c", sequences * max(prompt + steps, 256)
            return float(
                self._report("llama-batched-bench", *sizes, "-fa", flash, "--output-format", "jsonl")["speed_tg"]
            )
        sizes = ("-p", 0, "-d", prompt, "-n", steps) if steps else ("-p", prompt, "-d", 0, "-n", 0)  # type: ignore[assignment]
        return float(self._report("llama-bench", *sizes, "-fa", flash, "-r", 1, "-o", "jsonl")["avg_ts"])

    def perplexity(self, text: str, tokens: list[int]) -> float:
        splitting = Gguf(self._file).vocabulary.splitting
        same_tokens = "--no-escape", "--override-kv", f"tokenizer.ggml.pre=str:{splitting}"
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "text")
            file.write_text(text, "utf-8")
            printed = self._run("llama-perplexity", "-f", file, "-c", len(tokens), "--chunks", 1, *same_tokens)
        if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", printed)):
            raise OSError("llama-perplexity printed no result")
        return float(found[1])
