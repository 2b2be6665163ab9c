"""Builds a conversation from an API in which reasoning, text, calls and results are items of their own."""

from typing import Any

from .schemas import Object

Content = str | list[Object]


def text_part(text: str) -> Object:
    return {"type": "text", "text": text}


def image_part(url: str, name: str, detail: str = "auto") -> Object:
    """Errors point to the image by its `name`, which is its place in the request."""
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}, "name": name}


def _parts(content: Content) -> list[Object]:
    return [text_part(content)] if isinstance(content, str) else content


class Turns:
    def __init__(self) -> None:
        self.messages: list[Object] = []

    def add(self, message: Object) -> None:
        """Takes a whole message."""
        if message["role"] == "system":
            self.say("system", message["content"])
        else:
            self.messages.append(message)

    def say(self, role: str, content: Content) -> None:
        """Many templates take one system message, and none takes two turns of the assistant in a row."""
        if role == "assistant":
            self._assistant()["content"] += _parts(content)
        elif role == "system" and [message["role"] for message in self.messages[:2]] == ["system"]:
            self.messages[0]["content"] += [text_part(""), *_parts(content)]  # parts are joined by newlines
        else:
            self.messages.append({"role": role, "content": [*_parts(content)]})

    def reason(self, text: str) -> None:
        if text:
            self._assistant().setdefault("reasoning_content", []).append(text)

    def call(self, identity: str, name: str, arguments: Any) -> None:
        function = {"name": name, "arguments": arguments}
        self._assistant().setdefault("tool_calls", []).append(
            {"id": identity, "type": "function", "function": function}
        )

    def result(self, identity: str, content: Content) -> None:
        self.messages.append({"role": "tool", "tool_call_id": identity, "content": content})

    def _assistant(self) -> Object:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": []})
        return self.messages[-1]

    def for_chat(self) -> list[Object]:
        """Returns the messages as `ChatRequest` takes them."""
        return [
            message | {"reasoning_content": "\n".join(message["reasoning_content"])}
            if "reasoning_content" in message
            else message
            for message in self.messages
        ]
