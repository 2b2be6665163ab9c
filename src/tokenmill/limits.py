"""Every size, count, depth and time that a client controls. docs/limits.md lists them, and a test compares the two."""

# Connections and bodies
CONNECTIONS = 4096  # from one address
HEADER_BYTES = 65_536
HEADER_SECONDS = 75  # longer than clients keep an idle connection, so none is closed just as it is reused
BODY_SECONDS = 120
BODY_BYTES = 8 << 20  # the default of --max-body-bytes
BODY_BYTES_PER_PLACE = 256 << 10  # a body takes places in the queue by its size, which bounds the memory of all bodies
JSON_DEPTH = 128
JSON_NODES = 262_144  # objects, arrays and strings, with keys
JSON_ITEMS = 1_500_000  # of all arrays and objects, so with token ids
STDIN_BYTES = 64 << 20  # of a command's prompt: over ten million tokens

# Fields
MESSAGES = 16_384  # in a conversation
TEMPLATE_SECONDS = 5  # to render one conversation
TEMPLATE_CHARACTERS = 1 << 25  # that it renders to
TOOLS = 1024
POOLED_TEXTS = 2048  # to embed or to rerank in one request
SAMPLES = 128
TOP_LOGPROBS = 20
LOGIT_BIASES = 65_536
STOP_STRINGS = 64
STOP_STRING_CHARACTERS = 1024
STOP_TOKEN_IDS = 1024
CACHE_SALT_CHARACTERS = 1024
PROMPT_TOKENS = 1 << 24  # of all of a request's sequences
TOKENIZE_TOKENS = 262_144  # or the context, if that is longer

# Images
IMAGES = 256  # in a conversation
IMAGE_PIXELS = 80_000_000  # as it is stored
IMAGE_SIDE = 32_768
CONVERSATION_PIXELS = 1 << 30
IMAGE_FILE_BYTES = 256 << 20
FETCH_BYTES = 32 << 20  # of all of a conversation's URLs, as is the next
FETCH_SECONDS = 30
WAITING_IMAGE_BYTES = 512 << 20  # of resized images. Further ones wait as they came, and are decoded again
IMAGE_ROW_BYTES = 256 << 20  # of a tower's results that wait for their turn, and again of those kept for later

# Constraints. Their times are processor time, which the load on the machine hardly changes.
CONSTRAINT_BYTES = 4 << 20  # as JSON
CHOICES = 65_536
CONSTRAINT_SECONDS = 10  # to compile one
MASK_SECONDS = 2  # to find the tokens that may come next
CONSTRAINT_MEMORY_BYTES = 1 << 30

# Replies
REPLY_VALUES = 1 << 22  # tokens and alternatives, in all choices
UNREAD_CHUNKS = 1024  # then generation pauses until the reader catches up
UNREAD_SECONDS = 300
STORED_BYTES = 256 << 20  # of all responses that `previous_response_id` can name
STORED_RESPONSE_BYTES = 32 << 20  # of one, with its conversation


class PromptTooLong(ValueError):
    """Client libraries recognise this error by the two phrases in its message, and then shorten or reroute."""

    def __init__(self, tokens: int, limit: int, *, exact: bool = True, text: str | None = None) -> None:
        """Unless it is `exact`, counting stopped at `tokens`. `text` names one that was to be embedded or reranked."""
        count = f"{tokens}" if exact else f"at least {tokens}"
        super().__init__(
            f"prompt is too long: {text or 'it'} has {count} tokens, and this model's maximum context length is "
            f"{limit} tokens{'; shorten it, or set truncate' if text else ', output included'}"
        )
