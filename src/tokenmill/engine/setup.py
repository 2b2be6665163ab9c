"""From options and a checkpoint to a running engine."""

import collections
import os
import warnings
from dataclasses import dataclass

from ..cache import PAGE_SIZE, PRECISIONS, PagedState, PagePool, RecurrentState, SlotPool
from ..checkpoints import Checkpoint, Tokenizer
from ..decoding import Grammars, Sampler, SamplingParams
from ..decoding.params import check_number, defaults_from
from ..formats import QUANTIZATIONS
from ..host import available_memory, usable_cores
from ..kernels.cpu import runtime
from ..kernels.cpu.runtime.settings import MAX_THREADS
from ..layers import Loader
from ..models import model_for
from ..progress import on_demand, stage
from .engine import Engine
from .request import Request
from .runner import Room, Runner
from .scheduler import Scheduler
from .snapshots import SnapshotScheduler

_IDLE_SHARE = 16  # by default, prefixes that nobody is using take up to this fraction of the free memory
_STATE_SHARE = 4  # and recurrent states and their snapshots up to this one


@dataclass(frozen=True)
class Options:
    """As `LLM` documents them."""

    quant: str | None
    kv_cache: str
    threads: int | None
    device: str
    max_context: int | None
    cache_tokens: int | None
    step_tokens: int
    max_sequences: int
    prefix_cache: bool
    trust_remote_code: bool

    def __post_init__(self) -> None:
        for name, choices in (
            ("quant", [*QUANTIZATIONS, None]),
            ("kv_cache", [*PRECISIONS]),
            ("device", ["auto", "cpu"]),
        ):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {getattr(self, name)!r}")
        for name in ("prefix_cache", "trust_remote_code"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        check_number("threads", self.threads, 1, MAX_THREADS, whole=True)
        check_number("max_context", self.max_context, 1, whole=True)
        check_number("cache_tokens", self.cache_tokens, 1, 2**31 - PAGE_SIZE, whole=True)
        for name in ("step_tokens", "max_sequences"):
            if getattr(self, name) is None:
                raise TypeError(f"{name} must be an integer, not None")
            check_number(name, getattr(self, name), 1, 1 << 16, whole=True)


@dataclass(frozen=True)
class Loaded:
    engine: Engine
    tokenizer: Tokenizer
    grammars: Grammars
    prefix_cache: bool
    defaults: SamplingParams
    eos_ids: frozenset[int]
    vocabulary: int
    context: int
    threads: int
    weight_bytes: int
    streamed_bytes: int  # weights that each step reads
    cache_bytes_per_token: int
    kernels: collections.Counter[str]  # launches in a decode step


def _pool(options: Options, context: int, bytes_per_token: int) -> PagePool:
    fitting = available_memory() // max(bytes_per_token, 1)
    if options.cache_tokens is None:
        idle = fitting // _IDLE_SHARE // PAGE_SIZE * options.prefix_cache
        wanted = options.max_sequences * -(-context // PAGE_SIZE) + idle
        return PagePool(max(min(fitting // 2 // PAGE_SIZE, wanted, 2**31 // PAGE_SIZE), 1), idle)
    if options.cache_tokens > fitting:
        raise ValueError(f"cache_tokens is {options.cache_tokens}, but the free memory holds only {fitting}")
    pages = -(-options.cache_tokens // PAGE_SIZE)
    return PagePool(pages, pages * options.prefix_cache)


def start(name: str | os.PathLike[str], options: Options, progress: bool) -> Loaded:
    threads = int(options.threads or usable_cores())
    target = runtime.settings().target
    checkpoint = Checkpoint(name, progress)
    model = model_for(checkpoint, options.trust_remote_code)
    context = int(options.max_context or model.context)
    if context > model.context:
        raise ValueError(f"max_context is {context}, but the model's context is {model.context}")
    tokenizer = checkpoint.tokenizer()
    configs = checkpoint.config, checkpoint.config.section("text_config"), checkpoint.generation
    eos_ids = {token for config in configs for token in config.items("eos_token_id", int)}
    eos_ids |= {token for token in [tokenizer.special_id("eos_token")] if token is not None}
    try:
        defaults = defaults_from(checkpoint.generation.values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{checkpoint.generation.origin}: {error}") from None

    tensors = checkpoint.tensors()
    with stage(f"Loading {checkpoint.name}", progress) as report, runtime.configured(fixed_threads=threads):
        loader = Loader(tensors, options.quant, report)
        model.load(loader)
    if unread := [tensor for tensor in tensors.unread() if not model.ignores(tensor)]:
        warnings.warn(f"the model in config.json does not use {len(unread)} tensors, such as {unread[0]}", stacklevel=3)

    precision = PRECISIONS[options.kv_cache]
    bytes_per_token = sum(state.bytes_per_token(precision) for state in model.states() if isinstance(state, PagedState))
    pool = _pool(options, context, bytes_per_token)
    context = min(context, pool.capacity * PAGE_SIZE)
    sequences, slots = options.max_sequences, None
    scheduler: Scheduler[Request] = Scheduler(pool, options.step_tokens, sequences)
    if bytes_per_slot := sum(state.bytes_per_slot for state in model.states() if isinstance(state, RecurrentState)):
        fitting = available_memory() // _STATE_SHARE // bytes_per_slot
        sequences = max(min(sequences, fitting * 3 // 4), 1)
        slots = SlotPool(sequences, max(min(fitting // 4, 4 * sequences), 1))
        scheduler = SnapshotScheduler(pool, slots, options.step_tokens, sequences)
    runner = Runner(model, precision, Room(pool.capacity, context, options.step_tokens, sequences, sequences), slots)
    engine = Engine(scheduler, runner, Sampler(runner.logits, context), threads)
    with (
        on_demand(f"Compiling kernels for {target.name} (once)", progress) as report,
        runtime.configured(on_compile=report),
    ):
        kernels = engine.compile()
    return Loaded(
        engine,
        tokenizer,
        Grammars(tokenizer, model.vocabulary, eos_ids),
        options.prefix_cache,
        defaults,
        frozenset(eos_ids),
        model.vocabulary,
        context,
        threads,
        loader.weight_bytes,
        loader.streamed_bytes,
        bytes_per_token,
        kernels,
    )
