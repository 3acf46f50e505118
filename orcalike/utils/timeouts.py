"""The limits on waiting, some of which an environment variable can change."""

import os

CALL_TIMEOUT_S = 120  # for an actor or a task that has nothing to compute
FETCH_TIMEOUT_S = 1800  # for one block of data
START_TIMEOUT = "ORCALIKE_START_TIMEOUT_S"
CONNECT_TIMEOUT = "ORCALIKE_CONNECT_TIMEOUT_S"
FREEZE_TIMEOUT = "ORCALIKE_FREEZE_TIMEOUT_S"
COLLECTIVE_TIMEOUT = "ORCALIKE_COLLECTIVE_TIMEOUT_S"
TRACKING_TIMEOUT = "ORCALIKE_TRACKING_TIMEOUT_S"
_DEFAULTS = {
    START_TIMEOUT: 600,
    CONNECT_TIMEOUT: 30,
    FREEZE_TIMEOUT: 120,
    COLLECTIVE_TIMEOUT: 3600,
    TRACKING_TIMEOUT: 30,
}


def timeout(name: str) -> float:
    return float(os.environ.get(name, _DEFAULTS[name]))
