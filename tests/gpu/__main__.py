"""`python -m tests.gpu`: checks the kernels and the engine on a GPU, and then times them. It needs no network.

Each stage has a share of 8 minutes, and leaves what it does not use to the next. One that runs out has failed.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


def write_random_llama(folder, device="cuda", **changes):
    import torch
    import transformers

    from ..engine.tiny import write_tokenizer

    with torch.device(device):
        config = transformers.LlamaConfig(**LLAMA_3_8B | changes)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    write_tokenizer(Path(folder))


def stages(folder):
    """(title, seconds, Python's arguments)"""
    workers = str(min(len(os.sched_getaffinity(0)), 16))
    checks = ["tests/gpu/test_kernels.py", "tests/gpu/test_limits.py", "tests/gpu/test_engine.py"]
    write = f"from tests.gpu.__main__ import write_random_llama; write_random_llama({folder!r})"
    bench = ["-m", "tokenmill", "bench"]
    return [
        ("Checks", 210, ["-m", "pytest", "-q", "--tb=short", "-n", workers, *checks]),
        ("Operators", 120, [*bench, "ops", "--device", "cuda", "--compile", "--rounds", "3"]),
        ("Writing a random model in the shape of Llama 3 8B", 50, ["-c", write]),
        ("The engine", 90, [*bench, "model", "--device", "cuda", "--model", folder]),
    ]


def run(arguments, seconds):
    """Whether it succeeded in time."""
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            return process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            print("Out of time.", flush=True)
            os.killpg(process.pid, signal.SIGINT)  # so that pytest reports what has failed so far
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(8)
            return False
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main():
    import torch

    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU. Without one, `make test` runs the kernels in Triton's interpreter.")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass it on to stages as ignored
    deadline, failed = time.monotonic(), []
    with tempfile.TemporaryDirectory() as folder:
        for title, seconds, arguments in stages(folder):
            print(f"\n== {title}", flush=True)
            deadline += seconds
            if not run(arguments, deadline - time.monotonic()):
                failed.append(title)
    sys.exit(f"Failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
