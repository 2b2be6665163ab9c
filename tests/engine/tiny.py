"""Small random checkpoints, written by transformers, with sizes that fill no tile."""

import json

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import decoders, models, normalizers, processors

from tokenmill import SamplingParams

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 331  # more than the tokenizer knows
BOS, EOS = 1, 2
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def write_tokenizer(folder, added=()):
    """In the manner of Llama 2: it adds BOS, marks spaces, strips the first one and falls back to bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdefghijklmnopqrstuvwxyz"]
    merges = [("▁", letter) for letter in "abcdefghijklmnopqrstuvwxyz"]
    vocabulary = {piece: index for index, piece in enumerate(pieces + ["".join(pair) for pair in merges])}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in added])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


SETTINGS = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 109,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


def perturbed(model):
    """Norm weights, biases, sinks, scalars and routers start as ones or zeros, which would hide their misuse."""
    for name, tensor in model.state_dict().items():  # with the buffers that are saved
        is_plain = tensor.ndim <= 1 or tensor.min() == tensor.max() or "correction_bias" in name
        if is_plain and tensor.is_floating_point():
            tensor += 0.2 * torch.randn_like(tensor)
    return model


def write_model(folder, dtype=torch.float32, shard_size="1GB", family="llama", **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SETTINGS | changes)
    )
    perturbed(model).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder)
    return folder


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def random_ids(length, seed=0):
    return torch.randint(3, VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def oracle(model):
    is_text = type(transformers.AutoConfig.from_pretrained(model)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
    return auto.from_pretrained(model, dtype=torch.float32, experts_implementation="eager").eval()


@torch.inference_mode()
def oracle_scores(reference, ids):
    """The log-probability of each token after the first."""
    ids = torch.tensor(ids)
    return reference(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def scores(llm, ids):
    [out] = llm.generate([ids], SamplingParams(max_tokens=0, prompt_logprobs=True))
    assert out.prompt_logprobs[0] is None
    return torch.tensor(out.prompt_logprobs[1:])
