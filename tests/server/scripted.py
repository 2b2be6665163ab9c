"""`tokenmill`, whose model says what a test has written into $SCRIPT, and notes there what it was told.

Without a script, the model writes what it likes.
"""

import json
import os
import re
from pathlib import Path

MARKERS = ["<think>", "</think>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
_FIRST_BYTE, _EOS = 3, 2


class Script:
    def __init__(self, folder):
        self._replies, self._prompt = Path(folder, "replies"), Path(folder, "prompt")

    def say(self, *replies):
        self._replies.write_text(json.dumps(replies))

    def next_reply(self, prompt):
        self._prompt.write_text(prompt)
        reply, *rest = json.loads(self._replies.read_text()) or [None] if self._replies.exists() else [None]
        self.say(*rest)
        return reply

    @property
    def prompt(self):
        return self._prompt.read_text()


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def _follow(script):
    from tokenmill.engine.request import Request

    accept, start = Request.accept, Request.__init__

    def started(self, parent, sample, text, *rest):
        start(self, parent, sample, text, *rest)
        tokenizer = text._tokenizer
        markers = {text: index for index, text in tokenizer.added_tokens.items()}
        reply = script.next_reply(tokenizer.decode(parent.prompt, keep_special=True))
        parts = re.split(f"({'|'.join(MARKERS)})", reply or "")
        tokens = [
            id
            for part in parts
            for id in ([markers[part]] if part in MARKERS else [_FIRST_BYTE + b for b in part.encode()])
        ]
        self.script = iter([] if reply is None else [*tokens, _EOS])

    Request.__init__ = started
    Request.accept = lambda self, token, score: accept(self, next(self.script, token), score)


if __name__ == "__main__":
    from tokenmill.cli import main

    _follow(Script(os.environ["SCRIPT"]))
    main()
