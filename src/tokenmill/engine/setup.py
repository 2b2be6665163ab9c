"""From options and a checkpoint to a running engine."""

import collections
import contextlib
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from .. import runtime
from ..cache import KVCacheManager
from ..cache.folder import private_folder
from ..chat import ChatEncoder
from ..checkpoints import Checkpoint, Tensors, Tokenizer
from ..checkpoints.adapter import Adapter
from ..checkpoints.pooling import PoolingSpec
from ..decoding import Grammars, Markers, Sampler, SamplingParams
from ..decoding.params import defaults_from
from ..host import spare_address_space, usable_cores
from ..layers import Loader, Placement
from ..layers.lora import Adapters
from ..layers.pooler import Pooler
from ..models import Bert, Decoder, Model, model_for
from ..models.footprint import Split, check_fit
from ..models.unused import check_unused
from ..models.vision import Vision
from ..parallel import Launch
from ..progress import on_demand, stage
from ..runtime.devices import is_gpu
from ..runtime.memory import release_freed
from .card import ModelCard, card_of, chat_encoder_of, context_of, pooling_of
from .config import EngineConfig
from .core import EngineCore
from .cost import step_cost
from .data_parallel import DataParallelEngine
from .drafting import (
    Speculator,
    check_can_draft,
    check_same_vocabulary,
    drafter_cache_specs,
    drafters_for,
    drafts_change_nothing,
    head_of,
    rows_of_logits,
)
from .engine import Engine
from .image_encoder import ImageEncoder
from .offloading import offload
from .placement import choose_types, explaining_exhaustion, find_device, room_for_weights
from .pooling import PoolingEngine
from .ranks import Ranks, check_split
from .request import Request
from .runner import ModelRunner
from .scheduler import Scheduler
from .sizing import Sharing, bytes_per_token, cache_bytes, size_cache
from .towers import attach_tower, load_tower, open_tower

_ROOM_WITH_HEAD = 0.8  # of the memory. A head that nobody asked for must leave the rest to the cache


@dataclass(frozen=True)
class Loaded:
    engine: EngineCore
    card: ModelCard
    pooler: Pooler | None
    vision: Vision | None
    token_types: int  # that the model tells apart
    adapters: list[str]  # their names, in the order of their numbers
    tokenizer: Tokenizer
    chat: ChatEncoder
    grammars: Grammars
    prefix_cache: bool
    defaults: SamplingParams
    eos_ids: frozenset[int]
    markers: Markers | None
    vocab_size: int
    context: int
    device: torch.device
    threads: int
    weight_bytes: int  # on this rank
    streamed_bytes: int  # weights that each step reads
    int8_products: float  # that a prompt's token takes with quantised weights, so without the head's
    cache_bytes_per_token: int
    cache_bytes: int  # if all of it were in use
    kernels: collections.Counter[str]  # launches in a decode step
    speculation: str | None  # the method in use, which "auto" has chosen if it was asked to


def eos_ids_of(checkpoint: Checkpoint, tokenizer: Tokenizer) -> frozenset[int]:
    configs = checkpoint.config, checkpoint.config.section("text_config"), checkpoint.generation
    listed = [token for config in configs for token in config.items("eos_token_id", int)]
    named = [*tokenizer.end_ids, tokenizer.special_id("eos_token")]
    return frozenset(token for token in [*listed, *named] if token is not None)


def _defaults(checkpoint: Checkpoint) -> SamplingParams:
    try:
        return defaults_from(checkpoint.generation.values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{checkpoint.generation.origin}: {error}") from None


class _Network(NamedTuple):
    """What is to be loaded: the model, or the network that drafts for it."""

    model: Model
    title: str
    checkpoint: Checkpoint


def _load(
    model: Model,
    name: str,
    tensors: Tensors,
    quant: str | None,
    placement: Placement,
    progress: bool,
    adapters: Adapters | None = None,
) -> Loader:
    with stage(f"Loading {name}", progress) as report:
        loader = Loader(tensors, quant, report, placement, adapters)
        model.load(loader)
    return loader


def _check_unread(model: Model, name: str, tensors: Tensors, ranks: Ranks | None) -> None:
    unread = [tensor for tensor in tensors.unread() if not model.ignores(tensor)]
    if ranks:
        unread = sorted(set(unread).intersection(*ranks.coordinator.control.all_gather_object(unread)))
    check_unused(name, unread, model.owns)


def _check_fit(
    networks: Sequence[tuple[Checkpoint, Model | None]],
    options: EngineConfig,
    device: torch.device,
    launch: Launch,
    reserved: int = 0,
) -> None:
    split = Split(dense=options.tensor_parallel, experts=max(options.tensor_parallel, options.expert_parallel))
    check_fit(networks, max(room_for_weights(device, launch.local_ranks) - reserved, 0), options.quant, split)


def _open(
    name: str | os.PathLike[str],
    options: EngineConfig,
    device: torch.device,
    launch: Launch,
    progress: bool,
    revision: str | None = None,
) -> _Network:
    checkpoint = Checkpoint(name, progress, revision)
    if checkpoint.gguf_file:  # asking for its settings downloads it
        _check_fit([(checkpoint, None)], options, device, launch)
    model = model_for(checkpoint, options.trust_remote_code)
    if is_gpu(device) and not model.recordable:
        kind = (
            "is an encoder, which the engine runs"
            if isinstance(model, Bert)
            else "runs through transformers, which the engine does"
        )
        raise ValueError(f"{checkpoint.name} {kind} only on the CPU")
    return _Network(model=model, title=checkpoint.name, checkpoint=checkpoint)


def _drafting_networks(
    main: _Network, tokenizer: Tokenizer, options: EngineConfig, device: torch.device, launch: Launch, progress: bool
) -> list[_Network]:
    settings = options.speculate
    if settings and settings.model is not None:
        draft = _open(settings.model, options, device, launch, progress)
        check_same_vocabulary(draft.checkpoint, tokenizer)
        check_can_draft(draft.model)
        check_split(draft.model, draft.title, options, is_draft=True)
        return [draft]
    if settings and settings.method in ("mtp", "hybrid"):
        head = head_of(main.model, main.checkpoint, options.step_tokens)
        return [_Network(model=head, title="its MTP head", checkpoint=main.checkpoint)]
    return []


def _optional_head(main: _Network, options: EngineConfig, device: torch.device) -> _Network | None:
    """Returns the MTP head for "auto", if there is one and it fits. Ranks go without, since all would have to agree."""
    if not options.speculate or options.speculate.method != "auto" or options.ranks > 1:
        return None
    try:
        head = head_of(main.model, main.checkpoint, options.step_tokens)
        room = int(_ROOM_WITH_HEAD * room_for_weights(device, 1))
        check_fit([(main.checkpoint, main.model), (main.checkpoint, head)], room, options.quant)
    except (ValueError, MemoryError):
        return None
    return _Network(model=head, title="its MTP head", checkpoint=main.checkpoint)


def _load_optional(head: _Network, quant: str | None, placement: Placement, progress: bool) -> Loader | None:
    try:
        return _load(head.model, head.title, head.checkpoint.tensors(), quant, placement, progress)
    except ValueError as error:
        warnings.warn(f"drafting by n-grams, since the MTP head cannot be loaded: {error}", stacklevel=1)
        return None


def _method_in_use(options: EngineConfig, has_network: bool) -> str | None:
    method = options.speculate.method if options.speculate else None
    if method != "auto":
        return method
    return "hybrid" if has_network else "ngram"


def _int8_products(model: Model, loader: Loader) -> float:
    head = model.vocab_size * model.hidden_size // loader.shard.ranks if isinstance(model, Decoder) else 0
    return min(loader.quantised_products, loader.quantised_products + loader.float_products - head)


def _check_options_suit(main: _Network, pooling: PoolingSpec | None, options: EngineConfig) -> None:
    drafts = options.speculate and options.speculate.method != "auto"
    if pooling and (drafts or options.is_divided or options.prefill_ranks or options.lora):
        raise ValueError(
            f"{main.title} generates nothing, so it takes no speculation, no adapters and only plain data_parallel"
        )
    if options.lora and not isinstance(main.model, Decoder):
        raise ValueError(f"{main.title} runs through transformers, so it takes no adapters")
    check_split(main.model, main.title, options)


def _pooler(model: Model, tensors: Tensors, pooling: PoolingSpec) -> Pooler:
    assert isinstance(model, Bert | Decoder)
    classifier = model.classifier(tensors, pooling.score_activation) if pooling.task == "rerank" else []
    return Pooler(pooling, model.hidden_size, classifier)


def start(
    name: str | os.PathLike[str],
    options: EngineConfig,
    progress: bool,
    launch: Launch | None = None,
    sharing: Sharing | None = None,
) -> Loaded:
    """On any rank but the first, this serves the first until that ends, and then ends the process."""
    advice = "lower max_context, cache_tokens, step_tokens, max_sequences or threads, or set quant"
    with contextlib.ExitStack() as on_failure, explaining_exhaustion(str(name), advice):
        loaded = _start(name, options, progress, launch or Launch.planned(options.ranks), sharing, on_failure)
        on_failure.pop_all()
    if (ranks := loaded.engine.ranks) and ranks.coordinator.rank:
        with runtime.configured(fixed_threads=loaded.threads):
            (loaded.engine if isinstance(loaded.engine, DataParallelEngine) else ranks).follow()
    return loaded


def _start(
    name: str | os.PathLike[str],
    options: EngineConfig,
    progress: bool,
    launch: Launch,
    sharing: Sharing | None,
    on_failure: contextlib.ExitStack,
) -> Loaded:
    threads = int(options.threads or max(usable_cores() // launch.local_ranks, 1))
    progress = progress and not launch.rank
    spare_address_space()
    device = find_device(options.device, launch.local_rank, launch.local_ranks)
    target = "the GPU" if is_gpu(device) else runtime.settings().target.name
    if options.cache_dir is not None:
        private_folder(options.cache_dir)  # so that its faults come before the load
    main = _open(name, options, device, launch, progress, options.revision)
    model, _, checkpoint = main
    pooling = pooling_of(checkpoint, model)
    _check_options_suit(main, pooling, options)
    context = context_of(model, pooling, options)
    chat = chat_encoder_of(checkpoint, options)
    sources_of_adapters = [Adapter(source, progress) for source in (options.lora or {}).values()]
    adapters = Adapters(sources_of_adapters) if sources_of_adapters else None
    tokenizer = chat.tokenizer
    tower = (
        "only the first rank does"
        if launch.rank and options.is_divided
        else open_tower(checkpoint, model, tokenizer, options)
    )
    defaults = _defaults(checkpoint)
    eos_ids = chat.end_ids(eos_ids_of(checkpoint, tokenizer))

    placement, precision = choose_types(device, options.kv_cache, checkpoint.config)
    is_auto = options.speculate is not None and options.speculate.method == "auto"
    if is_auto and (pooling or not drafts_change_nothing(model, precision, device)):
        options = replace(options, speculate=None)
    planned = [main, *_drafting_networks(main, tokenizer, options, device, launch, progress)]
    _check_fit(
        [(one.checkpoint, one.model) for one in planned],
        options,
        device,
        launch,
        sharing.reserved_bytes if sharing else 0,
    )
    sources = [(one.model, one.title, one.checkpoint.tensors()) for one in planned]
    head = _optional_head(main, options, device)
    ranks = None
    if options.ranks > 1:
        with stage(f"Starting {options.ranks} ranks", progress):
            ranks = Ranks(
                launch, checkpoint.local_name, replace(options, revision=None), device, checkpoint.config.values
            )
        on_failure.callback(ranks.dismiss)
        placement = ranks.place(placement)
    together = ranks.coordinator.control.all_succeeding() if ranks else contextlib.nullcontext()
    with runtime.configured(fixed_threads=threads), together:
        loaders = [_load(*sources[0], options.quant, placement, progress, adapters)]
        loaders += [_load(*source, options.quant, placement, progress) for source in sources[1:]]
        pooler = _pooler(model, loaders[0].tensors, pooling) if pooling else None
    for adapter in sources_of_adapters:
        adapter.check_used()
    for source in sources:
        _check_unread(*source, ranks)
    networks = [network for network, _, _ in sources]
    with runtime.configured(fixed_threads=threads):
        if head and (loader := _load_optional(head, options.quant, placement, progress)):
            networks.append(head.model)
            loaders.append(loader)
        if not isinstance(tower, str):
            tower = load_tower(tower, main.title, options, placement, progress)
    del head  # with whatever it had read, if it failed
    vision, longest_span = attach_tower(tower, model, chat, ranks if options.is_divided else None)
    specs = [*model.cache_specs(), *(spec for drafter in networks[1:] for spec in drafter_cache_specs(drafter))]
    card = card_of(checkpoint, options, model, pooling, chat)
    longest_span = context if card.is_encoder else min(longest_span, context)
    step_tokens = max(options.step_tokens, longest_span and longest_span + options.max_sequences)
    sizes = size_cache(specs, precision, options, context, step_tokens, device, ranks, sharing)
    cache = KVCacheManager(sizes)
    for network in networks:
        network.set_context(min(sizes.context, network.max_context))
    max_sampled = 0 if pooler else rows_of_logits(options.speculate, sizes.step_tokens, sizes.max_sequences)
    runner = ModelRunner(model, model.cache_specs(), cache, sizes, max_sampled=max_sampled, device=device, ranks=ranks)
    speculator = None
    runners = [runner]
    with (
        on_demand(f"Compiling kernels for {target} (once)", progress) as report,
        runtime.configured(on_compile=report, fixed_threads=threads),
    ):
        if is_gpu(device):
            report("a decode step")
        if settings := options.speculate:
            drafters = drafters_for(settings, networks[1] if networks[1:] else None, runner, loaders)
            speculator = Speculator(settings, drafters, runner, step_cost(model, loaders[0], precision))
            runners += speculator.runners
        image_encoder = ImageEncoder(vision, chat.image_reader, cache) if vision and chat.image_reader else None
        scheduler = Scheduler[Request](cache, options.step_tokens, image_encoder.is_ready if image_encoder else None)
        engine: EngineCore
        if pooler:
            engine = PoolingEngine(scheduler, runner, pooler, threads)
        else:
            sampler = Sampler(runner.logits, sizes.max_sequences, sizes.context)
            engine = Engine(scheduler, runner, sampler, speculator, image_encoder, threads)
        kernels = engine.compile()
        if ranks and is_gpu(device):  # later, only the first rank would be asked to
            engine.compile_all()
    store = None
    if (options.cache_dir is not None or options.prefill_ranks) and not card.is_encoder:
        files = [file for one in planned for file in one.checkpoint.files()]
        files += [file for adapter in sources_of_adapters for file in adapter.files()]
        store = offload(options, files + ([] if isinstance(tower, str) or not tower.file else [tower.file]), runners)
    release_freed()
    loaded = Loaded(
        engine=engine,
        card=replace(card, context=sizes.context, takes_images=vision is not None),
        pooler=pooler,
        vision=vision,
        token_types=model.token_types if isinstance(model, Bert) else 1,
        adapters=list(options.lora or ()),
        tokenizer=tokenizer,
        chat=chat,
        grammars=Grammars(tokenizer, model.vocab_size, eos_ids),
        prefix_cache=options.prefix_cache and not card.is_encoder,
        defaults=defaults,
        eos_ids=eos_ids,
        markers=chat.reasoning_markers(eos_ids),
        vocab_size=model.vocab_size,
        context=sizes.context,
        device=device,
        threads=threads,
        weight_bytes=sum(loader.weight_bytes for loader in loaders) + (vision.weight_bytes if vision else 0),
        streamed_bytes=loaders[0].streamed_bytes,
        int8_products=_int8_products(model, loaders[0]),
        cache_bytes_per_token=bytes_per_token(specs, precision).total(),
        cache_bytes=cache_bytes(specs, sizes),
        kernels=kernels,
        speculation=_method_in_use(options, has_network=len(networks) > 1),
    )
    if ranks and not options.is_divided:
        return replace(loaded, engine=DataParallelEngine(loaded, ranks, options, store))
    return loaded
