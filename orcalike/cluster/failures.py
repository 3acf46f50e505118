"""Turns the failure of a Ray task into an error in the user's words."""

import contextlib
from collections.abc import Iterator

import ray

from orcalike.cluster.context import Context
from orcalike.errors import OrcalikeError, UserCodeError


@contextlib.contextmanager
def explaining_ray_failures(context: Context, doing: str) -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        raise explain(error, context, doing) from None


def explain(error: BaseException, context: Context, doing: str) -> OrcalikeError:
    chain = [error]
    while (inner := getattr(chain[-1], "cause", None) or chain[-1].__cause__) is not None:
        chain.append(inner)
    ours = [link for link in chain if isinstance(link, OrcalikeError)]
    if ours:
        return ours[-1]
    root = chain[-1]
    if isinstance(root, ray.exceptions.GetTimeoutError):
        return context.failure(f"Gave up waiting for a Ray task while {doing}.")
    if isinstance(root, ray.exceptions.RayError):
        return context.failure(f"Ray failed while {doing}: {str(root)[:1500]}")
    return UserCodeError(
        f"{type(root).__name__} while {doing}: {root}\n\n{error}", None, str(error)
    )
