"""What a checkpoint's files may declare. docs/models.md lists these limits, and a test compares the two.

Each is far above any published model's, and low enough that nothing slow or large is made before a tensor's shape can
contradict it.
"""

import re

HEADER_BYTES = 100_000_000  # of a JSON file, or of the header of a safetensors or GGUF file
JSON_DEPTH = 64
GGUF_VALUES = 8_388_608  # keys, tensors and entries of arrays in a header, together
LAYERS = 1024
EXPERTS = 16_384  # in a layer
HEADS = 1024
HEAD_DIM = 4096
CHANNELS = 1_048_576  # hidden and intermediate sizes, and ranks
VOCAB_SIZE = 4_194_304
COUNT = 2_147_483_647  # any other whole number, such as a context or a window
PATTERN_CHARACTERS = 100_000  # of a regular expression that picks modules, with its counted repeats written out
PATTERN_SECONDS = 1  # to match one against a module's name

# Keys as config.json, GGUF metadata and LlmBoost's config spell them. The first match counts.
_BY_KEY = [
    (re.compile(r"^(n|num|num_\w+|encoder|decoder)_layers?$|\.block_count$"), LAYERS),
    (re.compile(r"_experts$|\.expert_count$"), EXPERTS),
    (re.compile(r"_heads$|^n_head$|^multi_query_group_num$|\.head_count(_kv)?$"), HEADS),
    (re.compile(r"head_(dim|size)$|^kv_channels$|\.(key|value)_length$"), HEAD_DIM),
    (
        re.compile(r"(hidden|intermediate)_size(_mlp)?$|^n_embd$|^d_model$|_lora_rank$|(embedding|forward)_length$"),
        CHANNELS,
    ),
    (re.compile(r"vocab_size$"), VOCAB_SIZE),
]


def limit_for(key: str) -> int:
    """Returns the largest whole number that a setting of this name may hold."""
    return next((limit for keys, limit in _BY_KEY if keys.search(key)), COUNT)
