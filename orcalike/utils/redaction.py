"""Keeps credentials out of messages, logs and records."""

import os
import re
from collections.abc import Mapping, Sequence

_HIDDEN = "***"
_URI_PASSWORD = re.compile(r"(://[^/:@\s]*):[^@\s]*@")
_URI_QUERY = re.compile(r"(://[^?\s]*)\?[^\s'\"]*=[^\s'\"]*")
_SECRET_NAME = (
    r"secret|passw(?:or)?d|passphrase|credential|authorization|connection[._-]?string"
    r"|(?:session|sas|access|auth|api|bearer|refresh)[._-]?token"
    r"|(?:account|api|access|private|license|encryption|signing)[._-]?key"
)
# A tokenizer's settings end in the same word.
_NO_SECRET = "".join(f"(?<!{name}_)" for name in ("mask", "oov", "pad", "unk", "bos", "eos"))
_ENDING = rf"{_NO_SECRET}token|(?<![a-z])pwd"
_SETTING = re.compile(
    rf"((?:(?:{_SECRET_NAME})[\w.-]{{0,200}}|{_ENDING})(?:=|['\"]\s*:\s*)['\"]?)"
    r"(?:(?:Bearer|Basic) )?[^\s'\",;&)]+",
    re.IGNORECASE,
)
_SECRET_SETTING = re.compile(rf"{_SECRET_NAME}|(?:{_ENDING})$", re.IGNORECASE)
_DIRECTORIES = ("PWD",)  # the shell's, and no password
_SHORTEST_SECRET = 12  # a shorter value, such as "true", would be hidden wherever it occurs


def is_secret_name(name: object) -> bool:
    return name not in _DIRECTORIES and _SECRET_SETTING.search(str(name)) is not None


def is_secret(name: object, value: object) -> bool:
    return isinstance(value, str | bytes) and is_secret_name(name)


def redacted(text: object) -> str:
    """Hides a URI's password and query, settings named like secrets, and such variables' values."""
    hidden = _URI_PASSWORD.sub(rf"\1:{_HIDDEN}@", str(text))
    hidden = _URI_QUERY.sub(rf"\1?{_HIDDEN}", hidden)
    hidden = _SETTING.sub(rf"\1{_HIDDEN}", hidden)
    for name in filter(is_secret_name, list(os.environ)):
        if len(value := os.environ.get(name, "")) >= _SHORTEST_SECRET:
            hidden = hidden.replace(value, _HIDDEN)
    return hidden


def redacted_setting(name: object, value: object) -> str:
    """Also hides the entries of a dict that are named like secrets, whatever their values hold."""
    return redacted(_without_secrets(name, value))


def redacted_arguments(arguments: Sequence[str]) -> str:
    """For a command line, where a value may follow its option as a word of its own."""
    options = [
        "",
        *(word if word.startswith("-") and "=" not in word else "" for word in arguments),
    ]
    return redacted(list(map(_without_secrets, options, arguments)))


def holds_secret(name: object, value: object) -> bool:
    """Whether there is a text in it that is named like a secret, or that looks like one."""
    if isinstance(value, Mapping):
        return any(holds_secret(f"{name}.{key}", item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return any(holds_secret(name, item) for item in value if not isinstance(item, int | float))
    if isinstance(value, str) and any(x.search(value) for x in (_URI_PASSWORD, _SETTING)):
        return True
    return is_secret(name, value)


def _without_secrets(name: object, value: object) -> object:
    if is_secret_name(name):
        return _HIDDEN
    if type(value) is dict:
        return {key: _without_secrets(key, item) for key, item in value.items()}
    return value
