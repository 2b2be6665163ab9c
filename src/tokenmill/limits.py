"""Every size, count, depth and time that a client controls. docs/limits.md lists them, and a test compares the two."""

MESSAGES = 16_384  # in a conversation
TEMPLATE_SECONDS = 5  # to render one conversation
STOP_STRINGS = 64
STOP_STRING_CHARACTERS = 1024


class PromptTooLong(ValueError):
    """Client libraries recognise this error by the two phrases in its message, and then shorten or reroute."""

    def __init__(self, tokens: int, limit: int, *, exact: bool = True) -> None:
        """Unless it is `exact`, counting stopped at `tokens`."""
        count = f"{tokens}" if exact else f"at least {tokens}"
        super().__init__(f"prompt is too long: it has {count} tokens, and the maximum context length is {limit} tokens")
