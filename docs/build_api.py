"""Prints docs/api.md from the docstrings of the public names. `make docs` runs it."""

import inspect
import re
import textwrap

import orcalike
import orcalike.layers
import orcalike.ml

MODULES = (orcalike, orcalike.ml, orcalike.layers, orcalike.datasets, orcalike.tracking)
FIRST = ("init", "shutdown", "Context", "Estimator", "History", "AutoEstimator")
INTERNAL = ("on_shutdown", "check_open")
SECTION = re.compile(
    r"^(Args|Attributes|Returns|Raises|Example):\n((?:    .*\n?|\n(?=    ))+)", re.MULTILINE
)


def section(match):
    body = textwrap.dedent(match[2]).rstrip()
    if match[1] == "Example":
        return f"```pycon\n{body}\n```\n"
    if match[1] == "Returns":
        return f"**Returns:** {' '.join(body.split())}\n"
    entries = (entry.partition(": ") for entry in re.split(r"\n(?=\S)", body))
    rows = (f"| `{name}` | {' '.join(text.split())} |\n" for name, _, text in entries)
    return f"| {match[1].replace('Args', 'Arguments')} | |\n|---|---|\n{''.join(rows)}"


def call(name, function):
    given = inspect.signature(function).parameters.values()
    kept = [one.replace(annotation=one.empty) for one in given if one.name != "self"]
    return name + re.sub(r"<object object at \w+>", "...", str(inspect.Signature(kept)))


def entry(level, name, value):
    yield f"{'#' * level} {name}"
    if inspect.isroutine(value):
        yield f"`{call(name, value)}`"
    if text := inspect.getdoc(value):
        yield SECTION.sub(section, text + "\n").rstrip()
    if inspect.isclass(value):
        for member, own in vars(value).items():
            is_code = isinstance(own, property | classmethod) or inspect.isfunction(own)
            if is_code and not member.startswith("_") and member not in INTERNAL and own.__doc__:
                yield from entry(level + 1, f"{name}.{member}", getattr(value, member))


def page():
    parts = ["# API reference", "Built from the docstrings by `make docs`."]
    for module in MODULES:
        parts += [f"## {module.__name__}", inspect.getdoc(module)]
        for name in dict.fromkeys([*(x for x in FIRST if x in module.__all__), *module.__all__]):
            if not inspect.ismodule(value := getattr(module, name)):
                parts += entry(3, name, value)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
