"""`tokenmill bench model --speculate`: the speed of real answers with speculative decoding and without."""

import time
from dataclasses import replace
from statistics import median
from typing import Any

from ..decoding import SamplingParams
from ..engine import LLM, Completion
from ..engine.config import EngineConfig
from ..engine.setup import start
from ..progress import stage
from .machine import describe_device

_CODE = '''\
class Inventory:
    """Counts the items in a warehouse."""

    def __init__(self):
        self.items = {}

    def add(self, name, count=1):
        if count <= 0:
            raise ValueError("count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count=1):
        if self.items.get(name, 0) < count:
            raise KeyError(f"there are fewer than {count} of {name}")
        self.items[name] -= count
        if self.items[name] == 0:
            del self.items[name]

    def report(self):
        lines = [f"{name}: {count}" for name, count in sorted(self.items.items())]
        return "; ".join(lines) or "the warehouse is empty"
'''
_DOCUMENT = """\
Arrival. Boats longer than twelve metres must call the harbour office before they pass the outer buoy.

Mooring. Visitors tie up at the east pontoon, with two lines at the bow and two at the stern. Fenders are required on \
both sides, because a second boat may come alongside at any hour. Nobody may leave a boat unattended for more than \
three nights without handing a key to the office. In winds above force seven, the harbour master may move any boat to \
the inner basin, and the owner bears the cost of the tow. Water and electricity are metered, and are paid for on the \
morning of departure.

Waste. Oil, batteries and flares go to the locked shed behind the slipway, and never into the common bins.
"""
TASKS = {
    "edit": f"```python\n{_CODE}```\nAdd type hints to every method of this class.",
    "quote": f"{_DOCUMENT}\nQuote the paragraph on mooring in full, word for word.",
    "prose": "Write a story about a lighthouse keeper who finds a message in a bottle.",
}
_PARAMS = {
    "edit": SamplingParams(max_tokens=256, temperature=0),
    "quote": SamplingParams(max_tokens=256, temperature=0),
    "prose": SamplingParams(max_tokens=256, temperature=0.8, top_p=0.95, seed=0),  # greedy prose would go in loops
}


def _answer(llm: LLM, task: str) -> tuple[float, Completion]:
    """Returns the tokens per second after the first token, and the answer."""
    timed = [
        (time.perf_counter(), chunk) for chunk in llm.stream([{"role": "user", "content": TASKS[task]}], _PARAMS[task])
    ]
    first, _ = timed[0]
    last, chunk = timed[-1]
    if len(timed) < 2 or chunk.completion is None:
        raise ValueError(f"the model gave no answer to the task {task}")
    return (len(timed) - 1) / (last - first), chunk.completion


def measure(model: str, config: EngineConfig, rounds: int) -> dict[str, Any]:
    """Times each task with the speculation that `config` asks for, and with none."""
    assert config.speculate is not None
    loaded = start(model, config, progress=True)
    speculative = LLM(loaded)
    plain = LLM(start(model, replace(config, speculate=None), progress=True))
    results = []
    for task in TASKS:
        with stage(f"Timing {task}", True):
            runs = [(*_answer(plain, task), *_answer(speculative, task)) for _ in range(rounds)]
        slow, expected, fast, answers = zip(*runs, strict=True)
        results.append(
            {
                "workload": task,
                "tokens": len(answers[0].token_ids),
                "plain_tokens_per_second": median(slow),
                "tokens_per_second": median(fast),
                "ratio": median(ours / theirs for ours, theirs in zip(fast, slow, strict=True)),
                "drafted_tokens": median(answer.drafted_tokens for answer in answers),
                "accepted_tokens": median(answer.accepted_tokens for answer in answers),
                "same_answer": answers == expected,
            }
        )
    settings = {
        "model": model,
        "method": config.speculate.method,
        **describe_device(loaded.device, loaded.threads),
    }
    return settings | {"rounds": rounds, "results": results}
