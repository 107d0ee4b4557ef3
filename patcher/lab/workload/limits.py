"""The largest input that is read. Anything past these is refused before it costs time."""

MAX_LINE_CHARACTERS = 16 * 2**20
MAX_TOKENS = 2 * 2**20
MAX_ANSWERS = 1024  # A request's `n`.
MAX_REQUESTS_IN_BODY = 16_384
MAX_EMPTY_LINES = 1_100_000  # Over a spreadsheet's rows.
MAX_GENERATED_REQUESTS = 1_000_000
