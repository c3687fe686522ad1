"""The bounds on one request. They lie above real use, and docs/api.md lists them."""

BODY_BYTES = 16 * 2**20
NESTING = 128  # levels of arrays and objects in a body
OBJECTS = 2**19  # arrays and objects in a body
CHOICES_PER_PROMPT = 128
PROMPTS = 1024
CHOICES = 1024  # over all the prompts of a request
MESSAGES = 16_384  # and parts, or calls, in one message
TOOLS = 4096  # with those in namespaces, and those that turns load
STOP_STRINGS = 64
STOP_LENGTH = 1024  # characters
STOP_TOKENS = 1024
LOGIT_BIASES = 4096
ALLOWED_TOKENS = 2**18
BAD_WORDS = 1024
BAD_WORD_LENGTH = 256  # characters
INPUTS = 2048  # to embed, or to rerank
SALT_LENGTH = 1024  # characters
ID_LENGTH = 256  # characters
ECHOED = 2**23  # prompt tokens, times choices, times one more than `logprobs`
TOKENIZED = 2**21  # tokens, on the routes that no context length bounds

# Work on more than this leaves the event loop. Below it, a thread would cost more than it saves.
INLINE_BYTES = 4096
INLINE_SCORES = 256

KEEP_ALIVE_SECONDS = 5.0  # of silence in a stream
