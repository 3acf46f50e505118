"""Keeps credentials out of messages and logs."""

import os
import re

_HIDDEN = "***"
_URI_PASSWORD = re.compile(r"(://[^/:@\s]*):[^@\s]*@")
_URI_QUERY = re.compile(r"(://[^?\s]*)\?[^\s'\"]*=[^\s'\"]*")
_SECRET_NAME = r"secret|passw(?:or)?d|(?:session|sas|access|auth)[._-]?token|account[._-]?key"
_SETTING = re.compile(
    rf"((?:{_SECRET_NAME})[\w.-]{{0,200}}(?:=|['\"]\s*:\s*)['\"]?)[^\s'\",;&)]+", re.IGNORECASE
)
_SECRET_VARIABLE = re.compile(rf"{_SECRET_NAME}|_token$", re.IGNORECASE)
_SHORTEST_SECRET = 12  # a shorter value, such as "true", would be hidden wherever it occurs


def redacted(text: object) -> str:
    """Hides a URI's password and query, settings named like secrets, and such variables' values."""
    hidden = _URI_PASSWORD.sub(rf"\1:{_HIDDEN}@", str(text))
    hidden = _URI_QUERY.sub(rf"\1?{_HIDDEN}", hidden)
    hidden = _SETTING.sub(rf"\1{_HIDDEN}", hidden)
    for name in filter(_SECRET_VARIABLE.search, list(os.environ)):
        if len(value := os.environ.get(name, "")) >= _SHORTEST_SECRET:
            hidden = hidden.replace(value, _HIDDEN)
    return hidden


def redacted_setting(name: object, value: object) -> str:
    return _HIDDEN if _SECRET_VARIABLE.search(str(name)) else redacted(value)
