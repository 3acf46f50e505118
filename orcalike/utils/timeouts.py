"""The limits on waiting for workers and servers, some of which a variable can change."""

import os

FETCH_TIMEOUT_S = 1800  # for one block of data

START_TIMEOUT = "ORCALIKE_START_TIMEOUT_S"
FREEZE_TIMEOUT = "ORCALIKE_FREEZE_TIMEOUT_S"
TRACKING_TIMEOUT = "ORCALIKE_TRACKING_TIMEOUT_S"
_DEFAULTS = {START_TIMEOUT: 600.0, FREEZE_TIMEOUT: 120.0, TRACKING_TIMEOUT: 30.0}


def timeout(name: str) -> float:
    return float(os.environ.get(name, _DEFAULTS[name]))
