"""Short forms of settings, for saving and comparing."""

import hashlib
import json
import re


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def described(thing: object) -> str:
    """A repr that is the same in another process: without addresses."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(thing))
