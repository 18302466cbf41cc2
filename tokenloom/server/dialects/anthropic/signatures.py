"""A thinking block's signature. Clients drop a block that has none, and never look inside one.

It proves nothing here. When the client asks not to be shown the reasoning, it carries that back to us.
"""

from base64 import b64decode, b64encode
from contextlib import suppress

_MARK = b64encode(b"tokenloom").decode()


def signature(hidden_reasoning: str) -> str:
    return _MARK + b64encode(hidden_reasoning.encode()).decode()


def reasoning_in(signature: object) -> str:
    if isinstance(signature, str) and signature.startswith(_MARK):
        with suppress(ValueError):
            return b64decode(signature.removeprefix(_MARK)).decode()
    return ""
