"""Reads the command line, and calls one command."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence

import orcalike
from orcalike.cli import doctor, job_commands, listings
from orcalike.errors import OrcalikeError
from orcalike.jobs.server import default_address

_INPUT = "a dataset of the catalog, for `named_input(NAME)`"
_ADDRESS = "a job server, such as http://HOST:8265"


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    ours = words.index("--") if "--" in words else len(words)
    options = _parser().parse_args(words[:ours])
    options.arguments = words[ours + 1 :]
    try:
        return options.run(options) or 0
    except OrcalikeError as error:
        print(f"orcalike: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="orcalike", description=orcalike.__doc__)
    parser.add_argument("--version", action="version", version=orcalike.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., int | None]) -> Callable[..., object]:
        own = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        own.set_defaults(run=run)
        return own.add_argument

    add = command("submit", job_commands.submit)
    add_many = functools.partial(add, action="append", default=[])
    add("script", help="its arguments follow `--`")
    add("--address", default=default_address(), help=f"{_ADDRESS}; by default a new local cluster")
    add("--folder", help="the directory to send; by default the script's")
    add("--requirements", metavar="FILE", help="for pip, on top of what the cluster has")
    add_many("--env", dest="variables", metavar="NAME[=VALUE]", help="a variable to set")
    add("--experiment", metavar="NAME", help="records the job and its fits in MLflow")
    add_many("--input", dest="inputs", metavar="NAME=DATASET[:VERSION]", help=_INPUT)
    add("--no-wait", action="store_true", help="prints the job's id and returns; needs --address")

    for name in ("status", "logs", "stop"):
        add = command(name, getattr(job_commands, name))
        add("job", help="the id that `submit` printed")
        add("--address", help=f"{_ADDRESS}; by default where the job was submitted")
        if name == "logs":
            add("--follow", "-f", action="store_true", help="goes on until the job ends")

    for name, subject in (("runs", "experiment"), ("datasets", "name"), ("models", "name")):
        add = command(name, getattr(listings, name))
        add(subject, nargs="?", help="only this one")
        add("--json", action="store_true", help="prints all that is stored")

    add = command("doctor", doctor.doctor)
    add("--address", default=default_address(), help=f"{_ADDRESS}, or the head's HOST:PORT")
    return parser
