"""For each syntax: words of its family's template, its marker tokens, and replies as its models write them."""

from typing import NamedTuple

from tokenizers import AddedToken

from tokenmill.chat import ChatEncoder
from tokenmill.checkpoints import Tokenizer
from tokenmill.checkpoints.tokenizer import Definition

from .vocabularies import make_backend

PLAIN = "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
# Each sample calls ferry(pier="north", seats=2), and then clock().
FERRY = '{"pier": "north", "seats": 2}'
HERMES = (
    f'<tool_call>\n{{"name": "ferry", "arguments": {FERRY}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
)
LLAMA = [f'{{"name": "ferry", "parameters": {FERRY}}}', '{"name": "clock", "parameters": {}}']
LIST = f'[{{"name": "ferry", "arguments": {FERRY}}}, {{"name": "clock", "arguments": {{}}}}]'
PYTHON = '[ferry(pier="north", seats=2), clock()]'
TAGS = ["<tool_call>", "</tool_call>"]
PYTHON_TAGS = ["<|python_start|>", "<|python_end|>"]
DEEPSEEK = [
    "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"
    for words in ("tool calls begin", "tool call begin", "tool sep", "tool call end", "tool calls end")
]
ALL, ONE, SEP, ONE_END, ALL_END = DEEPSEEK
GLM_TAGS = [*TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|observation|>"]
GLM = (
    "<tool_call>ferry~<arg_key>pier</arg_key>~<arg_value>north</arg_value>~<arg_key>seats</arg_key>~"
    "<arg_value>2</arg_value>~</tool_call>~<tool_call>clock~</tool_call>"
)
LFM_TAGS = ["<|tool_call_start|>", "<|tool_call_end|>"]
OLMO_TAGS = ["<function_calls>", "</function_calls>"]
PHI_TAGS = ["<|tool_call|>", "<|/tool_call|>"]
NEXT = "<|start|>assistant"
MUSE = (
    ' to=ferry<|message|><atem:function_calls>\n<atem:invoke name="ferry">\n'
    '<atem:parameter name="pier">north</atem:parameter>\n<atem:parameter name="seats">2</atem:parameter>\n'
    f"</atem:invoke>\n</atem:function_calls><|eom|>{NEXT} to=clock<|message|>"
    '<atem:function_calls>\n<atem:invoke name="clock">\n</atem:invoke>\n</atem:function_calls>'
)


def harmony(header):
    return f"{header.format('ferry')}<|message|>{FERRY}<|end|>{NEXT}{header.format('clock')}<|message|>{{}}"


class Syntax(NamedTuple):
    words: str
    tokens: list[str]
    replies: list[str]  # the first is the form that a required call takes
    answer: str = "{}"  # the forms of an answer, and of text before calls
    preamble: str = "{}\n"


SYNTAXES = {
    "Generic": Syntax("", [*TAGS, "<|python_tag|>"], ["; ".join(LLAMA), HERMES, "<|python_tag|>" + "; ".join(LLAMA)]),
    "Hermes": Syntax("<tool_call>", TAGS, [HERMES]),
    "Ernie": Syntax("<tool_call> <response>", [*TAGS, "<response>", "</response>"], [HERMES]),
    "Llama3": Syntax(
        "<|start_header_id|>ipython", ["<|python_tag|>"], ["; ".join(LLAMA), "<|python_tag|>" + "; ".join(LLAMA)]
    ),
    "Llama4": Syntax("<|header_start|>ipython", PYTHON_TAGS, ["".join(LLAMA), "".join(LLAMA).join(PYTHON_TAGS)]),
    "Llama4Pythonic": Syntax(
        "<|header_start|>ipython [func_name1(param1=value1)]", PYTHON_TAGS, [PYTHON, PYTHON.join(PYTHON_TAGS)]
    ),
    "MistralList": Syntax(
        "[TOOL_CALLS]",
        ["[TOOL_CALLS]"],
        [f"[TOOL_CALLS]{LIST}", "[TOOL_CALLS] " + LIST.replace("}}", '}, "id": "a1b2c3d4e"}')],
    ),
    "MistralArgs": Syntax(
        "[TOOL_CALLS] [ARGS]",
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"],
        [
            f"[TOOL_CALLS]ferry[ARGS]{FERRY}[TOOL_CALLS]clock[ARGS]{{}}",
            f"[TOOL_CALLS]ferry[CALL_ID]a1b2c3d4e[ARGS]{FERRY}[TOOL_CALLS]clock[CALL_ID]000000001[ARGS]{{}}",
        ],
    ),
    "Granite": Syntax("<|tool_call|> <think></think> <response>", ["<|tool_call|>"], [f"<|tool_call|>{LIST}"]),
    "Granite32": Syntax(
        "<|tool_call|> Here is my thought process: Here is my response:", ["<|tool_call|>"], [f"<|tool_call|>{LIST}"]
    ),
    "Qwen3Coder": Syntax(
        "<tool_call> <function= <parameter=",
        TAGS,
        [
            "<tool_call>\n<function=ferry>\n<parameter=pier>\nnorth\n</parameter>\n<parameter=seats>\n2\n</parameter>\n"
            "</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>"
        ],
    ),
    "DeepSeekV3": Syntax(
        f"{ONE} ```json",
        DEEPSEEK,
        [
            f"{ALL}{ONE}function{SEP}ferry\n```json\n{FERRY}\n```{ONE_END}\n"
            f"{ONE}function{SEP}clock\n```json\n{{}}\n```{ONE_END}{ALL_END}"
        ],
    ),
    "DeepSeekV31": Syntax(
        ONE, DEEPSEEK, [f"{ALL}{ONE}ferry{SEP}{FERRY}{ONE_END}{ONE}clock{SEP}{{}}{ONE_END}{ALL_END}"]
    ),
    "Glm45": Syntax("<tool_call> <arg_key></arg_key>\n<arg_value>", GLM_TAGS, [GLM.replace("~", "\n")]),
    "Glm47": Syntax("<tool_call> <arg_key></arg_key><arg_value>", GLM_TAGS, [GLM.replace("~", "")]),
    "Lfm2": Syntax("List of tools: ", LFM_TAGS, [PYTHON.join(LFM_TAGS)]),
    "Olmo3": Syntax(
        "<function_calls> <functions> <think>", OLMO_TAGS, ['ferry(pier="north", seats=2)\nclock()'.join(OLMO_TAGS)]
    ),
    "NemotronV2": Syntax("<TOOLCALL> <think>", [], [f"<TOOLCALL>{LIST}</TOOLCALL>"]),
    "Phi4Mini": Syntax("<|tool|> <|/tool|>", [*PHI_TAGS, "<|tool|>", "<|/tool|>"], [LIST.join(PHI_TAGS)]),
    "Gemma4": Syntax(
        '<|tool_call> <|"|>',
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>", "<turn|>"],
        ['<|tool_call>call:ferry{pier:<|"|>north<|"|>,seats:2}<tool_call|><|tool_call>call:clock{}<tool_call|>'],
    ),
    "Harmony": Syntax(
        "<|channel|> <|message|> <|call|>",
        ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", "<|call|>", "<|return|>"],
        [
            harmony("<|channel|>commentary to=functions.{} <|constrain|>json"),
            harmony(" to=functions.{}<|channel|>commentary json"),
            harmony("<|channel|>commentary to=functions.{}"),
        ],
        answer="<|channel|>final<|message|>{}",
        preamble="<|channel|>commentary<|message|>{}<|end|>" + NEXT,
    ),
    "MuseGlimmer": Syntax(
        "<atem:function_calls> to=self <|message|>",
        ["<|message|>", "<|eom|>", "<|start|>", "<|eot|>"],
        [MUSE],
        answer=" to=user<|message|>{}",
        preamble=" to=user<|message|>{}<|eom|>" + NEXT,
    ),
}
SERIES = ["Harmony", "MuseGlimmer"]
TEXT_REASONING = ["Granite", "Granite32", "Olmo3", "NemotronV2", "Phi4Mini"]  # which have no tokens for it


def make_encoder(name, template=PLAIN, *, spelt=False):
    """The markers are special tokens, unless they are `spelt` out."""
    syntax = SYNTAXES[name]
    without = TAGS + ["<think>", "</think>"] * (name in TEXT_REASONING) + syntax.tokens
    backend = make_backend("byte level", without=without)
    backend.add_special_tokens([] if spelt else [AddedToken(text, normalized=False) for text in syntax.tokens])
    templates = {"default": f"{{# {syntax.words} #}}{template}"}
    return ChatEncoder(Tokenizer(Definition(backend=backend, special={"eos_token": "</s>"}, templates=templates)))
