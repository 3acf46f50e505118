"""What cloudpickle loses of the user's code, or does to it. Holds for cloudpickle>=3,<4."""

import contextlib
import sys
import types
from collections.abc import MutableMapping
from typing import Any

import cloudpickle

from orcalike.patches.tools import replacing


class Pickler(cloudpickle.Pickler):
    """Keeps the file of each function, and what Ray's object references and actors point to."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            # Version 3.1.3 drops the name, which tracebacks, debuggers and AutoGraph need.
            make, parts = self.dispatch_table[types.CodeType](value)
            return make, tuple(value.co_filename if x == "<dynamic-code>" else x for x in parts)
        # Ray teaches only its own copy of cloudpickle about its classes.
        rays = sys.modules.get("ray.cloudpickle")
        reduce = rays and rays.CloudPickler.dispatch.get(type(value))
        if reduce and type(value) not in self.dispatch_table:
            return reduce(value)
        return super().reducer_override(value)


def loading_classes_into(classes: MutableMapping[str, type]) -> contextlib.AbstractContextManager:
    """In the process that has sent a class, cloudpickle would overwrite the user's own.

    That class would then never see a later change to a function or variable that it uses.
    """
    return replacing(cloudpickle.cloudpickle, "_DYNAMIC_CLASS_TRACKER_BY_ID", classes)
