"""Embeddings and reranking, against sentence-transformers."""

import json
import random

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from tokenmill import LLM
from tokenmill.bench.pooling import measure
from tokenmill.engine.config import EngineConfig

from ..tiers import mostly_exhaustive
from .encoders import CONTEXT, write_body, write_embedder
from .tiny import edit_json

TEXTS = ["a cat", "", "  the Quick brown fox ", "shared start of two long texts a", "shared start of two long texts b"]
LONG = "one two three " * 9
PROSE = ["Berlin has 3.5 million inhabitants.", "Ein Kätzchen 🐈 schläft.", "It is known for its museums. " * 12]


def assert_near(ours, theirs, atol=1e-4):
    torch.testing.assert_close(ours, torch.as_tensor(theirs), atol=atol, rtol=0)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("bert"), "bert")


@pytest.mark.parametrize(
    ("family", "mode", "options"),
    [
        ("bert", "mean", {}),
        ("xlm-roberta", "cls", {"dense": True}),
        ("bert", ("max", "mean_sqrt_len_tokens", "weightedmean"), {"include_prompt": False}),
        ("qwen3", "lasttoken", {}),
        ("qwen3", "mean", {"default_prompt_name": "query"}),
    ],
)
def test_embeddings_are_those_of_sentence_transformers(tmp_path, family, mode, options):
    folder = write_embedder(tmp_path, family, mode, prompts={"query": "find it "}, **options)
    llm, reference = LLM(folder, kv_cache="f32", step_tokens=20), SentenceTransformer(str(folder), device="cpu")
    assert llm.max_context == CONTEXT
    for asked in ({}, {"prompt_name": "query"}, {"prompt": "x y "}):
        assert_near(llm.embed([*TEXTS, LONG], truncate=True, **asked), reference.encode([*TEXTS, LONG], **asked))


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "qwen3"])
def test_scores_are_those_of_sentence_transformers(tmp_path, family):
    folder = write_body(tmp_path, family, classifies=True)
    llm, reference = LLM(folder, kv_cache="f32"), CrossEncoder(str(folder), device="cpu")
    for query in ("cats", LONG, LONG * 2):
        documents = [*TEXTS[::2], LONG + "x"]
        assert_near(llm.rerank(query, documents, truncate=True), reference.predict([(query, one) for one in documents]))


def test_trained_models():
    name = "sentence-transformers/all-MiniLM-L12-v2"
    expected = SentenceTransformer(name, device="cpu").encode(PROSE, convert_to_tensor=True)
    assert_near(LLM(name).embed(PROSE), expected, 1e-3)
    assert (LLM(name, quant="q8_0").embed(PROSE) * expected).sum(1).min() > 0.999
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    query = "How many people live in Berlin?"
    expected = CrossEncoder(name, device="cpu").predict([(query, text) for text in PROSE])
    assert_near(LLM(name).rerank(query, PROSE), expected, 1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["FacebookAI/xlm-roberta-base", "intfloat/e5-small-v2", "google-bert/bert-base-uncased"]
)
def test_further_trained_models(name):
    assert_near(LLM(name).embed(PROSE), SentenceTransformer(name, device="cpu").encode(PROSE), 1e-3)


@pytest.mark.parametrize("quant", mostly_exhaustive([None, "q8_0"], "None"))
@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_a_text_has_the_same_bits_in_any_batch(tmp_path, family, quant):
    folder, draw = write_embedder(tmp_path, family), random.Random(0)
    texts = ["".join(draw.choices("ab ", k=draw.randrange(CONTEXT - 2))) for _ in range(40)]
    alone = LLM(folder, quant=quant, threads=1, prefix_cache=False)
    expected = torch.cat([alone.embed(text) for text in texts])
    for options in ({}, {"step_tokens": 7, "max_sequences": 3}):
        assert torch.equal(LLM(folder, quant=quant, **options).embed(texts), expected)


def test_the_files_of_older_releases_of_sentence_transformers(tmp_path):
    folder = write_embedder(tmp_path, "bert", "cls")
    expected = LLM(folder).embed(["abc"])
    (folder / "1_Pooling" / "config.json").write_text(
        '{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}'
    )
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 5, "do_lower_case": true}')
    assert torch.equal(LLM(folder).embed(["ABCDEF"], truncate=True), expected)


def test_a_long_text_is_cut_only_on_request(bert):
    llm = LLM(bert)
    with pytest.raises(ValueError, match=f"text 1 has at least .* maximum context length is {CONTEXT} .* truncate"):
        llm.embed(["a", LONG])
    assert torch.equal(llm.embed(" " * 50_000 + LONG * 100_000, truncate=True), llm.embed(LONG, truncate=True))
    assert LLM(bert, max_context=200).embed(LONG).shape == (1, 72)


def test_fewer_dimensions_keep_a_unit_vector_one(bert):
    llm = LLM(bert)
    assert_near(llm.embed(TEXTS, dimensions=9), torch.nn.functional.normalize(llm.embed(TEXTS)[:, :9]), 1e-6)
    assert llm.embed([]).shape == (0, 72)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("a"), "embeds texts, and the request needs one that generates"),
        (lambda llm: llm.rerank("a", ["b"]), "needs one that reranks"),
        (lambda llm: llm.embed([1]), "a string or a list of strings"),
        (lambda llm: llm.embed("a", dimensions=73), "between 1 and 72"),
        (lambda llm: llm.embed("a", prompt_name="passage"), "prompt_name is 'passage'"),
        (lambda llm: llm.embed("\ud800"), "not valid Unicode"),
    ],
)
def test_bad_calls(bert, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(LLM(bert))


def test_what_cannot_be_followed_is_refused(tmp_path, llm):
    with pytest.raises(ValueError, match="generates text, and the request needs one that embeds"):
        llm.embed("a")
    folder = write_embedder(tmp_path, "bert")
    with pytest.raises(ValueError, match="takes no speculation"):
        LLM(folder, speculate="ngram")
    modules = json.loads((folder / "modules.json").read_text())
    for last, message in [
        ({"type": "x.LSTM", "path": "2"}, "module LSTM"),
        ({"type": "Dense", "path": "../x"}, "outside"),
    ]:
        (folder / "modules.json").write_text(json.dumps([*modules, last]))
        with pytest.raises(ValueError, match=message):
            LLM(folder)
    (folder / "modules.json").unlink()
    edit_json(folder / "config.json", architectures=["BertForSequenceClassification"], id2label={"0": "a", "1": "b"})
    with pytest.raises(ValueError, match="2 labels"):
        LLM(folder)


def test_the_benchmark(bert):
    report = measure(str(bert), EngineConfig(), 5, 1)
    assert report["tokenmill_ratio"] == pytest.approx(report["texts_per_second"] / report["peer_texts_per_second"])
    assert report["least_cosine"] > 0.9999
