"""Random LoRA adapters, saved by PEFT."""

import peft
import torch

from .tiny import oracle, write_tokenizer


def write_adapter(base, folder, seed=0, merged=None, **settings):
    """Also saves the model with the adapter merged in, if `merged` names a folder."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | settings
    )
    model = peft.get_peft_model(oracle(base), config)
    model.save_pretrained(folder)
    if merged:
        model.merge_and_unload().save_pretrained(merged)
        write_tokenizer(merged)
    return folder
