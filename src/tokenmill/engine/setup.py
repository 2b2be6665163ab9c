"""From options and a checkpoint to a running engine."""

import collections
import contextlib
import os
import warnings
from dataclasses import dataclass

import torch

from ..chat import ChatEncoder
from ..checkpoints import Checkpoint, Tensors, Tokenizer
from ..decoding import Grammars, Markers, Sampler, SamplingParams
from ..decoding.params import defaults_from
from ..formats.memory import release_freed
from ..host import usable_cores
from ..kernels.backends import is_gpu
from ..kernels.cpu import runtime
from ..layers import Loader, Placement
from ..models import Model, model_for
from ..parallel import Launch
from ..progress import on_demand, stage
from .drafting import Speculator, check_same_vocabulary, drafters_for, head_of
from .engine import Engine
from .options import Options
from .placement import choose_types, find_device
from .ranks import Ranks, check_split
from .runner import Runner
from .sizing import size_for


@dataclass(frozen=True)
class Loaded:
    engine: Engine
    tokenizer: Tokenizer
    chat: ChatEncoder
    grammars: Grammars
    prefix_cache: bool
    defaults: SamplingParams
    eos_ids: frozenset[int]
    markers: Markers | None
    vocabulary: int
    context: int
    device: torch.device
    threads: int
    weight_bytes: int  # on this rank
    streamed_bytes: int  # weights that each step reads
    cache_bytes_per_token: int
    kernels: collections.Counter[str]  # launches in a decode step


def _eos_ids(checkpoint: Checkpoint, tokenizer: Tokenizer) -> frozenset[int]:
    configs = checkpoint.config, checkpoint.config.section("text_config"), checkpoint.generation
    listed = [token for config in configs for token in config.items("eos_token_id", int)]
    return frozenset(token for token in [*listed, tokenizer.special_id("eos_token")] if token is not None)


def _defaults(checkpoint: Checkpoint) -> SamplingParams:
    try:
        return defaults_from(checkpoint.generation.values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{checkpoint.generation.origin}: {error}") from None


def _load(model: Model, name: str, tensors: Tensors, quant: str | None, placement: Placement, progress: bool) -> Loader:
    if is_gpu(placement.device) and not model.recordable:
        raise ValueError(f"{name} runs through transformers, which the engine does only on the CPU")
    with stage(f"Loading {name}", progress) as report:
        loader = Loader(tensors, quant, report, placement)
        model.load(loader)
    return loader


def _warn_of_unread(model: Model, tensors: Tensors, ranks: Ranks | None) -> None:
    unread = [tensor for tensor in tensors.unread() if not model.ignores(tensor)]
    if ranks:
        unread = sorted(set(unread).intersection(*ranks.crew.control.compare(unread)))
    if unread:
        warnings.warn(f"the model in config.json does not use {len(unread)} tensors, such as {unread[0]}", stacklevel=5)


def _sources(
    checkpoint: Checkpoint, model: Model, tokenizer: Tokenizer, options: Options, progress: bool
) -> list[tuple[Model, str, Tensors]]:
    """What is to be loaded: the model, and the network that drafts for it if there is one."""
    settings = options.speculate
    if settings and settings.model is not None:
        draft = Checkpoint(settings.model, progress)
        check_same_vocabulary(draft, tokenizer)
        small = model_for(draft, options.trust_remote_code)
        check_split(small, draft.name, options, is_draft=True)
        return [(model, checkpoint.name, checkpoint.tensors()), (small, draft.name, draft.tensors())]
    sources = [(model, checkpoint.name, tensors := checkpoint.tensors())]
    if settings and settings.method != "ngram":
        sources.append((head_of(model, checkpoint.name, tensors, options.step_tokens), "its MTP head", tensors))
    return sources


def start(name: str | os.PathLike[str], options: Options, progress: bool, launch: Launch | None = None) -> Loaded:
    """On any rank but the first, this serves the first until that ends, and then ends the process."""
    with contextlib.ExitStack() as on_failure:
        loaded = _start(name, options, progress, launch or Launch.planned(options.ranks), on_failure)
        on_failure.pop_all()
    if (ranks := loaded.engine.ranks) and ranks.crew.rank:
        with runtime.configured(fixed_threads=loaded.threads):
            ranks.follow()
    return loaded


def _start(
    name: str | os.PathLike[str], options: Options, progress: bool, launch: Launch, on_failure: contextlib.ExitStack
) -> Loaded:
    threads = int(options.threads or max(usable_cores() // launch.local_ranks, 1))
    progress = progress and not launch.rank
    device = find_device(options.device, launch.local_rank, launch.local_ranks)
    target = "the GPU" if is_gpu(device) else runtime.settings().target.name
    checkpoint = Checkpoint(name, progress)
    model = model_for(checkpoint, options.trust_remote_code)
    check_split(model, checkpoint.name, options)
    context = int(options.max_context or model.context)
    if context > model.context:
        raise ValueError(
            f"max_context is {context}, but the model's context is {model.context} (max_position_embeddings)"
        )
    tokenizer, defaults = checkpoint.tokenizer(), _defaults(checkpoint)
    eos_ids = _eos_ids(checkpoint, tokenizer)

    placement, precision = choose_types(device, options.kv_cache, checkpoint.config)
    sources = _sources(checkpoint, model, tokenizer, options, progress)
    ranks = None
    if options.ranks > 1:
        with stage(f"Starting {options.ranks} ranks", progress):
            ranks = Ranks(launch, checkpoint.name, options, device, checkpoint.config.values)
        on_failure.callback(ranks.dismiss)
        placement = ranks.place(placement)
    together = ranks.crew.control.all_succeeding() if ranks else contextlib.nullcontext()
    with runtime.configured(fixed_threads=threads), together:
        loaders = [_load(*source, options.quant, placement, progress) for source in sources]
    for network, _, tensors in sources:
        _warn_of_unread(network, tensors, ranks)
    networks = [network for network, _, _ in sources]
    scheduler, room, slots, bytes_per_token = size_for(
        [state for one in networks for state in one.states()], options, context, device, ranks
    )
    runner, speculator = Runner(model, precision, room, slots), None
    with (
        on_demand(f"Compiling kernels for {target} (once)", progress) as report,
        runtime.configured(on_compile=report, fixed_threads=threads),
    ):
        if is_gpu(device):
            report("a decode step")
        if settings := options.speculate:
            drafters = drafters_for(settings, networks[1] if networks[1:] else None, precision, runner)
            speculator = Speculator(settings, drafters, scheduler, runner)
        engine = Engine(scheduler, runner, Sampler(runner.logits, room.sequences, room.context), speculator, threads)
        kernels = engine.compile()
    release_freed()
    return Loaded(
        engine,
        tokenizer,
        ChatEncoder(tokenizer),
        Grammars(tokenizer, model.vocabulary, eos_ids),
        options.prefix_cache,
        defaults,
        eos_ids,
        Markers.of(tokenizer, eos_ids),
        model.vocabulary,
        room.context,
        device,
        threads,
        sum(loader.weight_bytes for loader in loaders),
        loaders[0].streamed_bytes,
        bytes_per_token,
        kernels,
    )
