"""Writes a checkpoint with the shapes of Llama-3-8B and random weights, to time engines at a real size.

    python examples/random_llama.py Llama-3-8B-shapes --layers 8

It needs transformers. With the embedding and the head, 8 layers take 5.6 GB, in memory and on disk.
"""

import argparse

import torch
import transformers

SHAPES = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # any will do that has no more tokens than the model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--layers", type=int, default=8, help="the real model has 32")
    arguments = parser.parse_args()
    config = transformers.LlamaConfig(
        **SHAPES, num_hidden_layers=arguments.layers, max_position_embeddings=16384, rope_theta=500000.0
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(arguments.folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
