"""Chat templates, rendered as transformers renders them, but so that only the template makes control tokens."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..checkpoints import Tokenizer
from ..images import PreparedImage
from . import history
from .control import RESULT_MARKERS, Marks, control_tokens, openings, tags_of
from .formats import ChatFormat, Generic, SeriesFormat
from .images import expand
from .messages import EFFORTS, FIRST_IMAGE, IMAGE, IMAGES, REASONING_KEYS, InvalidChat, Message, not_unicode
from .sandbox import FUNCTIONS, LimitExceeded, Program

Tool = Mapping[str, Any]

_TOOL_INSTRUCTIONS = """You may call these functions:
<tools>
{tools}
</tools>

To call one, reply in this form:
{example}"""
_RESULT_FORM = "\n{}\n".join(RESULT_MARKERS)
_CUT = "[[the final message ends here]]"
_RESERVED = FUNCTIONS | {"messages", "tools", "bos_token", "eos_token", "unk_token", "pad_token"}
_TOOLS_VARIABLES = "tools", "xml_tools"  # SmolLM3's first template read only the second

_QUESTION = {"role": "user", "content": "?"}
_RULE = {"role": "system", "content": "sample_rule"}
_LATER_RULE = {"role": "system", "content": "sample_later"}
_FUNCTION = {"name": "sample_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_ANSWER = {"role": "assistant", "content": "sample_answer"}
_INSTRUCTED: list[list[Message]] = [
    [_RULE, _QUESTION],
    [_RULE, _LATER_RULE, _QUESTION],
    [_RULE, _QUESTION, _LATER_RULE],
    [_QUESTION, _ANSWER, _LATER_RULE, _QUESTION],
]
_REASONING = dict.fromkeys(REASONING_KEYS, "sample_reasoning")
# What a template may need before it shows calls. The fewest that work are used, in this order.
_CALL_REWRITES = history.with_short_ids, history.with_text_arguments, history.with_null_beside_calls
_ROLES = "system", "developer", "user", "assistant", "model", "tool", "function", "ipython", "observation"


def _exchange(num_calls: int) -> list[Message]:
    """Returns a sample conversation with so many calls in one turn, and their results."""
    calls = [
        {
            "id": f"call_sample_{index}",
            "type": "function",
            "function": {"name": f"sample_call_{index}", "arguments": {}},
        }
        for index in range(num_calls)
    ]
    results = [
        {"role": "tool", "content": f"sample_result_{index}", "tool_call_id": call["id"]}
        for index, call in enumerate(calls)
    ]
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _rewritten(messages: list[Message], rewrites: Sequence[history.Rewrite]) -> list[Message]:
    return functools.reduce(lambda turns, rewrite: rewrite(turns), rewrites, messages)


def _check_unicode(value: Any) -> None:
    """A lone surrogate in a conversation could pass for a mark."""

    def plain(other: Any) -> Any:
        if isinstance(other, Mapping):
            return dict(other)
        return list(other) if isinstance(other, Sequence | set | frozenset) else str(other)

    try:
        json.dumps(value, ensure_ascii=False, skipkeys=True, default=plain).encode()
    except UnicodeEncodeError as error:
        raise not_unicode(error.object[error.start]) from None
    except RecursionError:
        raise ValueError("the conversation is nested too deeply") from None


class _Rendered(NamedTuple):
    text: str  # with its control tokens marked
    turns: list[Message]  # in the form that the template took


class ChatTemplate:
    """A compiled template, and what it needs of a conversation.

    Templates skip in silence what they do not know, or refuse it. So each is tried on samples, and messages are
    rewritten into a form that it shows. Tools, calls and results that it shows in no form go into the messages' text.
    """

    def __init__(
        self, source: str, tokenizer: Tokenizer, chat_format: ChatFormat, image_marker: str | None = None
    ) -> None:
        self._format = chat_format
        self._image_marker = image_marker
        self._special = tokenizer.special
        self._needs_parts = False
        self._needs_reasoning_parts = False
        self._tools_variable = "tools"
        # With every tag marked, an unmarked one in a sample's prompt is one that the template builds from parts.
        tags = tags_of(tokenizer)
        literals = self._compile(source, Marks(tags, built={}))
        built = self._unmarked_in_samples()
        texts = "\n".join([*literals, tokenizer.chat_template or "", tokenizer.tool_template or ""])
        control = control_tokens(tokenizer, built | {tag for tag in tags if tag in texts or tag == image_marker})
        self._compile(source, Marks(control, openings(built, literals)))
        if built and (lost := self._unmarked_in_samples()):
            raise ValueError(f"the chat template makes {min(lost)} in a way that cannot be told from a message's text")
        self._encoder = tokenizer.guarded(control.values())
        headers = chat_format.call_markers if isinstance(chat_format, SeriesFormat) else ()
        self._reply_markers = [marker for marker in tokenizer.marker_ids if marker not in headers]

        question: list[Message] = [{"role": "user", "content": "sample_question"}]
        self._needs_parts = not self._shows_plainly(question) and self._shows_plainly(
            history.with_content_parts(question)
        )
        self._shows_system = self._shows([_RULE, _QUESTION], None, "sample_rule")
        self._drops_instructions = self._find_dropped_instructions()
        self._needs_reasoning_parts = self._find_reasoning_parts()
        self._shows_tools = self._find_tools_variable()
        self._call_rewrites = self._find_call_rewrites()
        # A template of no known format may print any role, and its model has still never seen a tool's.
        result = {**_exchange(1)[-1], "role": chat_format.result_role}
        self._shows_results = not isinstance(chat_format, Generic) and self._shows(
            [_QUESTION, _ANSWER, result], _TOOLS, result["content"]
        )

    def effort_variables(self, effort: str) -> dict[str, Any]:
        """Returns the variables that ask for this reasoning effort, or for the nearest that the model has."""
        thinks = effort != "none"
        variables: dict[str, Any] = {"enable_thinking": thinks, "thinking": thinks}  # as Qwen and DeepSeek name it
        if thinks or self._format.efforts:
            wanted = EFFORTS.index(effort)
            nearest = min(reversed(self._efforts), key=lambda level: abs(EFFORTS.index(level) - wanted), default=effort)
            variables[self._format.effort_variable] = nearest
        return variables

    @functools.cached_property
    def _efforts(self) -> Sequence[str]:
        """Qwen3.8's template and Mistral Small 4's refuse the levels that their models do not have."""
        name = self._format.effort_variable
        return self._format.efforts or [one for one in EFFORTS[1:] if self._sample([_QUESTION], None, {name: one})]

    def encode(
        self,
        messages: list[Message],
        tools: Sequence[Tool] | None,
        variables: Mapping[str, Any],
        max_tokens: int | None,
        continue_final_message: bool,
        images: Sequence[PreparedImage] = (),
    ) -> tuple[list[int], list[PreparedImage]]:
        """Returns the prompt's ids, with a marker for each span of slots, and the images in the prompt's order.

        `messages` is from `normalize_messages`.
        """
        if reserved := [name for name in variables if name in _RESERVED or name in self._special]:
            raise ValueError(f"chat_template_kwargs cannot set {reserved[0]}")
        texts = [{**turn, "content": turn["content"].replace(IMAGE, "")} for turn in messages] if images else messages
        _check_unicode([texts, tools, variables])
        turns = [self._turn(message) for message in messages]
        if self._drops_instructions and history.has_instructions(turns[self._shows_system :]):
            turns = history.with_instructions_from_user(turns, keep_leading=self._shows_system)
        if tools and not self._takes(tools):
            turns = self._with_tools(turns, tools)
            tools = None if self._shows_tools else tools
        render = self._render_open if continue_final_message else self._render
        marked, shown = render(turns, tools or None, variables)
        if images:
            assert self._image_marker
            marker = self._marks.mark(self._image_marker)
            if marked.count(marker) < len(images) and (moved := history.with_images_from_user(turns)) != turns:
                marked, shown = render(moved, tools or None, variables)
            numbers = [one for turn in shown if history.has_images(turn) for one in IMAGES.findall(turn["content"])]
            if not marked.count(marker) == len(numbers) == len(images):
                problem = f"the chat template writes {self._image_marker} {marked.count(marker)} times"
                raise InvalidChat("messages", f"{problem} for {len(images)} images; put images in the user's messages")
            images = [images[ord(number) - FIRST_IMAGE] for number in numbers]
            marked = expand(marked, self._image_marker, images, self._marks.mark)
        locate = functools.partial(self._marks.locate, marked)
        return self._encoder.encode(self._marks.unmark(marked), locate, max_tokens), list(images)

    def _takes(self, tools: Sequence[Tool]) -> bool:
        """A template that rewrites schemas may fail on one, as gpt-oss's does on an enum with a numeric default."""
        return self._shows_tools and self._shows([_QUESTION], tools)

    def _with_tools(self, turns: list[Message], tools: Sequence[Tool]) -> list[Message]:
        key = self._format.tools_key
        if key and self._shows([{**_RULE, key: "sample_tool"}, _QUESTION], None, "sample_tool"):
            return history.with_system_key(turns, key, self._format.write_tools(tools))
        listed = "\n".join(map(history.to_json, tools))
        example = self._marks.mark(self._format.write_example())
        text = _TOOL_INSTRUCTIONS.format(tools=listed, example=example)
        return history.with_system_text(turns, text, "system" if self._shows_system else "user")

    def _render(self, turns: list[Message], tools: Sequence[Tool] | None, variables: Mapping[str, Any]) -> _Rendered:
        """Renders the first form of the conversation that the template takes, or raises its first refusal."""
        refusals = []
        for form in self._forms(turns):
            try:
                return _Rendered(self._run(form, tools, variables), form)
            except LimitExceeded:
                raise
            except ValueError as refusal:
                refusals.append(str(refusal))
        raise ValueError(refusals[0])

    def _render_open(
        self, turns: list[Message], tools: Sequence[Tool] | None, variables: Mapping[str, Any]
    ) -> _Rendered:
        """Renders up to the end of the final message's text, which is trimmed only if the template trims it."""
        *earlier, final = turns
        if "tool_calls" in final:
            raise InvalidChat("continue_final_message", "a message with tool calls cannot be continued")
        tagged = {**final, "content": f"{final['content']}{_CUT} "}
        text, shown = self._render([*earlier, tagged], tools, variables)
        prompt, found, rest = text.rpartition(_CUT)
        if not found:
            raise InvalidChat("continue_final_message", "the chat template does not show the final message")
        return _Rendered(prompt if rest.startswith(" ") else prompt.rstrip(), shown)

    def _forms(self, turns: list[Message]) -> Iterator[list[Message]]:
        """Yields the conversation in ever plainer forms, so that any client's order of roles is taken."""
        yield from self._forms_of_calls(turns)
        if (alternating := history.with_instructions_from_user(turns, keep_leading=self._shows_system)) != turns:
            yield from self._forms_of_calls(alternating)

    def _forms_of_calls(self, turns: list[Message]) -> Iterator[list[Message]]:
        """Yields calls and results in ever plainer forms, so that a model's own replies are always taken back."""
        rewrites = self._call_rewrites
        first = self._as_text(turns, self._shows_results) if rewrites is None else _rewritten(turns, rewrites)
        yield first
        if rewrites is not None and (filled := history.with_gaps_filled(turns)) != turns:
            yield _rewritten(filled, rewrites)
        if (plain := history.with_gaps_filled(self._as_text(turns, keep_results=False))) != first:
            yield plain

    def _as_text(self, turns: list[Message], keep_results: bool) -> list[Message]:
        write_calls = functools.partial(self._format.write_calls, mark=self._marks.mark)
        turns = history.with_calls_as_text(turns, write_calls, None if keep_results else self._marks.mark(_RESULT_FORM))
        return history.with_result_role(turns, self._format.result_role)

    def _find_tools_variable(self) -> bool:
        """Returns whether there is a variable that the template shows tools from."""
        for self._tools_variable in _TOOLS_VARIABLES:
            if self._shows([_QUESTION], _TOOLS, "sample_tool"):
                return True
        self._tools_variable = "tools"
        return False

    def _find_dropped_instructions(self) -> bool:
        """Returns whether the template leaves out a system message without refusing it."""
        for turns in _INSTRUCTED:
            prompt = self._sample(turns, None, {})
            if prompt and any(turn["content"] not in prompt for turn in turns if turn["role"] == "system"):
                return True
        return False

    def _find_reasoning_parts(self) -> bool:
        turns: list[Message] = [_QUESTION, {**_ANSWER, **_REASONING}]
        as_parts = self._sample(history.with_reasoning_parts(turns), None, {})
        is_read = "sample_reasoning" in as_parts and "sample_answer" in as_parts and '"thinking"' not in as_parts
        return is_read and "'thinking'" not in as_parts and not self._shows(turns, None, "sample_reasoning")

    def _shows_preambles(self, rewrites: Sequence[history.Rewrite]) -> bool:
        """Whether the text before a call is shown, beside reasoning, and before the call's result."""
        question, turn, result = _exchange(1)
        turns = [question, {**turn, **_REASONING, "content": "sample_answer"}, result]
        return "sample_answer" in self._sample(_rewritten(turns, rewrites), _TOOLS, {}).partition(result["content"])[0]

    def _find_call_rewrites(self) -> Sequence[history.Rewrite] | None:
        """Returns the rewrites after which the template shows calls and results, or None if there are none."""

        def shows(num_calls: int, rewrites: Sequence[history.Rewrite]) -> bool:
            words = [f"sample_{kind}_{index}" for kind in ("call", "result") for index in range(num_calls)]
            return self._shows(_rewritten(_exchange(num_calls), rewrites), _TOOLS, *words)

        for size in range(len(_CALL_REWRITES) + 1):
            for rewrites in itertools.combinations(_CALL_REWRITES, size):
                if shows(1, rewrites):
                    in_turns = rewrites if shows(2, rewrites) else [history.with_one_call_a_turn, *rewrites]
                    return self._with_format_rewrites(in_turns)
        return None

    def _with_format_rewrites(self, rewrites: Sequence[history.Rewrite]) -> Sequence[history.Rewrite]:
        """Adds those of the format's own rewrites that this version of its template needs."""
        prompt = self._marks.unmark(self._sample(_rewritten(_exchange(1), rewrites), _TOOLS, {}))
        if self._format.result_marker not in prompt:
            rewrites = [*rewrites, self._format.with_own_results]
        return rewrites if self._shows_preambles(rewrites) else [self._format.without_preambles, *rewrites]

    def _turn(self, message: Message) -> Message:
        """The markers of reasoning and calls stay tokens in the assistant's own text, where templates look for them.

        The model wrote them as tokens, and none of them ends its turn or starts another.
        """
        if message["role"] != "assistant":
            return message
        return {**message, "content": self._marks.mark_only(message["content"], self._reply_markers)}

    def _compile(self, source: str, marks: Marks) -> list[str]:
        """Makes `source` the program that runs, with these marks. Returns its literals."""
        literals = []

        def rewrite(literal: str) -> str:
            literals.append(literal)
            return marks.mark_literal(literal)

        self._marks = marks
        self._program = Program(source, rewrite)
        special = {name: marks.mark(text) for name, text in self._special.items()}
        self._variables = {"documents": None, "add_generation_prompt": True, **special}
        return literals

    def _run(self, messages: list[Message], tools: Sequence[Tool] | None, variables: Mapping[str, Any]) -> str:
        if self._needs_reasoning_parts:
            messages = history.with_reasoning_parts(messages)
        if self._needs_parts or self._image_marker:
            messages = history.with_content_parts(messages, everywhere=self._needs_parts)
        given = {"messages": messages, "tools": tools} | ({self._tools_variable: tools} if tools else {})
        try:
            return self._program.render({**self._variables, **variables, **given})
        except LimitExceeded:
            raise
        except Exception as error:  # a template is a program, and can fail as any
            raise ValueError(f"the chat template rejects these messages: {self._marks.unmark(str(error))}") from None

    def _unmarked_in_samples(self) -> set[str]:
        """Renders each role, tools and reasoning, as far as the template takes them, and returns unmarked tokens."""
        found = set()
        turns = [{"role": role, "content": "sample", "reasoning_content": "sample"} for role in _ROLES]
        conversations = [_rewritten(_exchange(1), _CALL_REWRITES[:size]) for size in (1, 2, 3)]
        for turn in turns:
            conversations += [[turn, _QUESTION], [_QUESTION, turn]]
        for messages, tools, thinks in itertools.product(conversations, (None, _TOOLS), (False, True)):
            try:
                found |= self._marks.unmarked_tokens(self._run(messages, tools, {"enable_thinking": thinks}))
            except LimitExceeded:
                raise
            except ValueError:
                continue
        return found

    def _shows_plainly(self, question: list[Message]) -> bool:
        """Whether the prompt holds the sample question's text, and not a printed list of its parts."""
        return self._shows(question, None, "sample_question") and not self._shows(question, None, "'sample_question'")

    def _shows(self, messages: list[Message], tools: Sequence[Tool] | None, *words: str) -> bool:
        prompt = self._sample(messages, tools, {})
        return bool(prompt) and all(word in prompt for word in words)

    def _sample(self, messages: list[Message], tools: Sequence[Tool] | None, variables: Mapping[str, Any]) -> str:
        """Returns the prompt, or nothing if the template refuses."""
        with contextlib.suppress(ValueError):
            return self._run(messages, tools, variables)
        return ""
