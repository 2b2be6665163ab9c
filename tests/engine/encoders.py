"""Small random models that embed and rerank, saved by sentence-transformers."""

import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import models, normalizers, pre_tokenizers, processors

from .tiny import SETTINGS, perturbed

LETTERS = "abcdefghijklmnopqrstuvwxyz"
CONTEXT = 48
_FRAMES = {
    "bert": ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"),
    "xlm-roberta": ("[CLS] $A [SEP]", "[CLS] $A [SEP] [SEP] $B [SEP]"),
    "qwen3": ("$A [SEP]", "$A $B [SEP]"),
}


def write_body(folder, family, *, classifies=False):
    """Each letter is a token, so a text's length is easy to choose."""
    pieces = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
    backend = tokenizers.Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}))
    backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.TemplateProcessing(*_FRAMES[family], [("[CLS]", 2), ("[SEP]", 3)])
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    special = {"unk_token": "[UNK]", "pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_max_length=CONTEXT, model_input_names=inputs, **special
    )
    tokenizer.save_pretrained(folder)
    own = {"pad_token_id": 1, "num_labels": 1, "max_position_embeddings": 200}
    own |= {"type_vocab_size": 1} if family == "xlm-roberta" else {}
    torch.manual_seed(0)
    auto = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModel
    perturbed(auto.from_config(transformers.AutoConfig.for_model(family, **SETTINGS | own))).save_pretrained(folder)
    return folder


def write_embedder(folder, family, mode="mean", *, dense=False, include_prompt=True, **options):
    body = modules.Transformer(str(write_body(folder / "body", family)))
    pooling = modules.Pooling(SETTINGS["hidden_size"], mode, include_prompt=include_prompt)
    rest = [modules.Dense(pooling.get_embedding_dimension(), 20)] if dense else [modules.Normalize()]
    SentenceTransformer(modules=[body, pooling, *rest], device="cpu", **options).save(
        str(folder), create_model_card=False
    )
    return folder
