"""Our decoder, with the host's weights, caches and rotary tables."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from ...cache import KVPages
from ...checkpoints import Config
from ...host import attainable_memory
from ...layers.linear import Linear
from ...models import Llama
from ...models.footprint import in_units
from ...models.unused import check_unused
from ...parallel import Communicator
from ._inputs import forward_batch_of, rope_table_of
from ._ranks import Ranks, SummingLoader
from ._registry import LlmBoostRegister
from ._weights import Parameters, is_inside

_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
_SETTINGS = [
    "compute_dtype",
    "hidden_size",
    "num_heads",
    "n_kv_heads",
    "num_layers",
    "max_decode_length",
    "num_blocks",
    "block_size",
    "rms_norm_eps",
]


def _dtype(name: str, given: object) -> torch.dtype:
    """Returns the torch dtype with the name of `given`, so that any framework's type will do."""
    key = str(getattr(given, "__name__", given)).rpartition(".")[2].lower()
    if key not in _DTYPES:
        raise ValueError(f"{name} must be one of {', '.join(_DTYPES)}, not {given!r}")
    return _DTYPES[key]


class _Boost:
    """A back end, whose `config` is an object or a mapping. Call `set_weights` and `set_kvcache`, then `forward`.

    With a torch.distributed `group`, each of its ranks makes one, and they call `set_weights` and `forward` together.
    """

    _default_eps: ClassVar[float]

    def __init__(self, config: Any, group: Any = None) -> None:
        self._ranks = Ranks(None if group is None else Communicator.over("group", group))
        given = config if isinstance(config, Mapping) else {key: getattr(config, key, None) for key in _SETTINGS}
        settings = Config(dict(given), "config")
        self._dtype = _dtype("compute_dtype", given.get("compute_dtype"))
        self._hidden_size = settings.count("hidden_size")
        self._num_heads = settings.count("num_heads")
        self._num_kv_heads = settings.count("n_kv_heads", self._num_heads)
        self._head_dim = self._hidden_size // self._num_heads
        if self._hidden_size % (2 * self._num_heads) or self._num_heads % self._num_kv_heads:
            raise ValueError("hidden_size must be an even multiple of num_heads, and that a multiple of n_kv_heads")
        if self._num_kv_heads % self._ranks.count:
            raise ValueError(f"n_kv_heads is {self._num_kv_heads}, which {self._ranks.count} ranks cannot divide")
        self._num_heads //= self._ranks.count  # from here on, both count this rank's heads
        self._num_kv_heads //= self._ranks.count
        self._num_layers = settings.count("num_layers")
        self._context = settings.count("max_decode_length")
        self._cache_shape = (
            settings.count("num_blocks"),
            settings.count("block_size"),
            self._num_kv_heads,
            self._head_dim,
        )
        self._eps = settings.positive("rms_norm_eps", self._default_eps)
        self._model: tuple[Llama, Linear] | None = None
        self._head_rows: list[int] | None = None  # of each rank, if they divide the head
        self._k_caches: tuple[torch.Tensor, ...] = ()
        self._v_caches: tuple[torch.Tensor, ...] = ()
        self._caches: list[KVPages] = []
        self._prefill = False

    @property
    def k_caches(self) -> tuple[torch.Tensor, ...]:
        """Each layer's keys, as `set_kvcache` bound them."""
        return self._k_caches

    @property
    def v_caches(self) -> tuple[torch.Tensor, ...]:
        """Each layer's values, as `set_kvcache` bound them."""
        return self._v_caches

    def set_weights(self, parm_dict: Mapping[str, Any], dtype: object = torch.float16) -> None:
        """Casts this rank's weights to `dtype` and packs a copy of them."""
        with self._ranks.all_succeeding():
            body, head = self._load(parm_dict, _dtype("dtype", dtype))
        self._head_rows = self._ranks.head_rows(head.weight.shape[0], body.vocab_size)
        self._model = body, head

    def _load(self, given: Mapping[str, Any], dtype: torch.dtype) -> tuple[Llama, Linear]:
        """A rank's part is a model with fewer heads and channels, whose output projections are summed over ranks."""
        parameters = Parameters(
            given,
            dtype,
            num_layers=self._num_layers,
            hidden_size=self._hidden_size,
            q_size=self._num_heads * self._head_dim,
            kv_size=self._num_kv_heads * self._head_dim,
        )
        settings = {
            "vocab_size": parameters.vocab_size,
            "hidden_size": self._hidden_size,
            "intermediate_size": parameters.intermediate_size,
            "num_hidden_layers": self._num_layers,
            "num_attention_heads": self._num_heads,
            "num_key_value_heads": self._num_kv_heads,
            "head_dim": self._head_dim,
            "rms_norm_eps": self._eps,
            "attention_bias": parameters.has_bias("self_attn"),
            "mlp_bias": parameters.has_bias("mlp"),
        }
        model = Llama(Config(settings, "config"))
        model.has_head = False
        model.load(loader := SummingLoader(parameters, self._ranks.shard))
        head = loader.column_parallel("lm_head", (parameters.head_rows, self._hidden_size))
        check_unused("the back end", parameters.unread(), is_inside, noun="parameters")
        return model, head

    def set_kvcache(
        self, k_caches: Sequence[torch.Tensor] | None = None, v_caches: Sequence[torch.Tensor] | None = None
    ) -> None:
        """Binds each layer's floats [num_blocks, block_size, own KV heads, head_dim], which `forward` writes."""
        keys = self._checked("k_caches", k_caches)
        values = self._checked("v_caches", v_caches)  # before either is bound, so that a refusal changes nothing
        self._k_caches = keys
        self._v_caches = values
        pairs = zip(self._k_caches, self._v_caches, strict=True)
        self._caches = [KVPages(k.transpose(1, 2), v.transpose(1, 2)) for k, v in pairs]

    def _checked(self, name: str, caches: Sequence[torch.Tensor] | None) -> tuple[torch.Tensor, ...]:
        shape = self._cache_shape
        if caches is None:
            needed = self._num_layers * math.prod(shape) * self._dtype.itemsize
            available = attainable_memory()
            if needed > available:
                raise MemoryError(f"{name} needs {in_units(needed)} of memory, but {in_units(available)} is available")
            return tuple(torch.zeros(shape, dtype=self._dtype) for _ in range(self._num_layers))
        if len(caches) != self._num_layers or not all(isinstance(x, torch.Tensor) and x.shape == shape for x in caches):
            raise ValueError(f"{name} must be {self._num_layers} tensors of shape {list(shape)}")
        return tuple(caches)

    def add_flags(self, is_first_iteration: bool) -> None:
        """Selects prefill if `is_first_iteration`, and otherwise decode."""
        self._prefill = bool(is_first_iteration)

    def forward(self, boost_inputs: Mapping[str, Any]) -> torch.Tensor:
        """Returns float32 logits [rows, vocab_size]: of `lm_head_indices` in prefill, or of each sequence in decode."""
        if self._model is None or not self._caches:
            raise RuntimeError("call set_weights and set_kvcache before forward")
        body, head = self._model
        with self._ranks.all_succeeding():
            batch = forward_batch_of(boost_inputs, self._prefill, self._context)
            tables = [rope_table_of(boost_inputs, name, self._head_dim) for name in ("cos_embed", "sin_embed")]
        self._ranks.check_same(batch)
        body.rotary.tables = tables
        hidden = body.hidden(batch, self._caches)
        logits = head(hidden, out=torch.empty(len(hidden), head.weight.shape[0], dtype=torch.float32))
        return self._ranks.joined(logits, self._head_rows) if self._head_rows else logits


@LlmBoostRegister.register(alias="Llama")
@LlmBoostRegister.register()
class LlamaBoost(_Boost):
    _default_eps = 1e-5


@LlmBoostRegister.register(alias="Qwen")
@LlmBoostRegister.register()
class QwenBoost(_Boost):
    """Qwen 1.5 to 2.5: Llama with biases, which either back end takes from the weights."""

    _default_eps = 1e-6
