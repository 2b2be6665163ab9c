"""`tokenmill bench model --speculate`: the speed of real answers with speculative decoding and without."""

import time
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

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
_SUBJECTS = (
    *("a lighthouse keeper", "a baker", "a lost dog", "an astronaut", "a violin", "a flood", "a spy", "a night train"),
    *("a beekeeper", "a duel", "a desert", "a locked door", "a chess player", "an old map", "a robot", "a wedding"),
)


class _Task(NamedTuple):
    prompts: list[str]
    params: SamplingParams


_GREEDY = SamplingParams(max_tokens=256, temperature=0)
_FREE = SamplingParams(max_tokens=128, temperature=0.8, top_p=0.95, ignore_eos=True)  # greedy prose would go in loops
_STORIES = [f"Write a long story about {subject}." for subject in _SUBJECTS]
_TASKS = {
    "copy": _Task([f"Repeat the following text exactly, word for word.\n\n{_DOCUMENT}"], _GREEDY),
    "edit": _Task([f"```python\n{_CODE}```\nAdd type hints to every method of this class."], _GREEDY),
    "prose": _Task(_STORIES[:1], _FREE),
    "batch": _Task(_STORIES, replace(_FREE, max_tokens=64)),
}


class _Run(NamedTuple):
    speed: float  # in tokens per second, from when all sequences have their first token
    answers: list[Completion]


def _answer(llm: LLM, name: str, seed: int) -> _Run:
    task = _TASKS[name]
    conversations = [[{"role": "user", "content": prompt}] for prompt in task.prompts]
    params = replace(task.params, seed=seed)
    timed = [(time.perf_counter(), chunk) for chunk in llm.stream(conversations, params)]
    firsts: dict[int, int] = {}
    for index, (_, chunk) in enumerate(timed):
        firsts.setdefault(chunk.prompt_index, index)
    times = [moment for moment, _ in timed[max(firsts.values()) :]]
    if len(times) < 2:
        raise ValueError(f"the model gave no answer to the task {name}")
    answers = [chunk.completion for _, chunk in timed if chunk.completion]
    answers.sort(key=lambda answer: answer.prompt_index)
    return _Run(speed=(len(times) - 1) / (times[-1] - times[0]), answers=answers)


def _compare(plain: LLM, speculative: LLM, name: str, rounds: int) -> dict[str, Any]:
    """The engines take turns, and so does which of them goes first."""
    runs: dict[LLM, list[_Run]] = {plain: [], speculative: []}
    for index in range(rounds):
        for llm in (speculative, plain) if index % 2 else (plain, speculative):
            runs[llm].append(_answer(llm, name, seed=index))
    pairs = list(zip(runs[speculative], runs[plain], strict=True))
    ratios = [ours.speed / theirs.speed for ours, theirs in pairs]
    answers = [run.answers for run in runs[speculative]]
    return {
        "workload": name,
        "tokens": sum(len(answer.token_ids) for answer in answers[0]),
        "plain_tokens_per_second": median(run.speed for run in runs[plain]),
        "tokens_per_second": median(run.speed for run in runs[speculative]),
        "ratio": median(ratios),
        "ratios": ratios,
        "drafted_tokens": median(sum(answer.drafted_tokens for answer in batch) for batch in answers),
        "accepted_tokens": median(sum(answer.accepted_tokens for answer in batch) for batch in answers),
        "same_answer": all(ours.answers == theirs.answers for ours, theirs in pairs),
    }


def measure(model: str, config: EngineConfig, rounds: int) -> dict[str, Any]:
    """Times each task with the speculation that `config` asks for, and with none."""
    loaded = start(model, config, progress=True)
    if loaded.speculation is None:
        raise ValueError("auto does not speculate with this model on this device; name a method")
    speculative = LLM(loaded)
    plain = LLM(start(model, replace(config, speculate=None), progress=True))
    results = []
    for name in _TASKS:
        with stage(f"Timing {name}", True):
            results.append(_compare(plain, speculative, name, rounds))
    settings = {"model": model, "method": loaded.speculation, **describe_device(loaded.device, loaded.threads)}
    return settings | {"rounds": rounds, "results": results}
