"""The code blocks of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert {kind for kind, _ in found} <= {"python", "sh"}, "no test would run that block"
    return [code for kind, code in found if kind == language]
