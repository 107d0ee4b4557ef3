"""Lets `explain` find a request by the id that the log or the client saw, with no id written."""

import hashlib
import re

# Short enough that many guessed ids fit one digest, and long enough to tell requests apart.
_DIGEST_BYTES = 4
# vLLM puts the route in front of a client's id. Inside the engine it also puts the choice's number
# in front of that, and the prompt's number and eight random characters behind.
_ROUTE = re.compile(r"^(chatcmpl|cmpl)-")
_ADDED_BY_THE_ENGINE = re.compile(r"^\d+_|-[0-9a-f]{8}$")
_PROMPT_NUMBER = re.compile(r"^(cmpl-.*)-\d+$")


def digest_of_engine_id(request_id: str, engine: str) -> str:
    as_answered = _PROMPT_NUMBER.sub(r"\1", _ADDED_BY_THE_ENGINE.sub("", request_id))
    return digest_of_client_id(as_answered, engine)


def digest_of_client_id(request_id: str, engine: str) -> str:
    """`engine` is random for each start of a server, so recordings cannot be matched by id."""
    text = f"{engine} {_ROUTE.sub('', request_id)}".encode(errors="surrogatepass")
    return hashlib.blake2s(text, digest_size=_DIGEST_BYTES).hexdigest()
