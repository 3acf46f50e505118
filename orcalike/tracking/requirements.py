"""The packages that a stored model needs, in the versions that are installed here."""

import functools
import json
import re
import sys
from collections.abc import Mapping
from importlib import metadata

from orcalike.model.files.archive import config_of
from orcalike.shipping import stored_code
from orcalike.utils.redaction import redacted

# A model's results, its file or its pickled code depend on their versions.
_ALWAYS = ("orcalike", "keras", "tensorflow", "numpy", "pandas", "pyarrow", "ray", "cloudpickle")


def requirements_of(model_file: bytes, code: bytes | None) -> list[str]:
    words = set(re.findall(r'"module": "([\w.]+)"', config_of(model_file)))
    words |= stored_code.words_in(code) if code else set()
    modules = {word.partition(".")[0] for word in words if word in sys.modules}
    modules |= {"tensorflow_text"} & sys.modules.keys() if "keras_hub" in modules else set()
    # A module that several packages share, such as `google`, does not tell which is needed.
    owners = (set(_packages_by_module().get(module, ())) for module in {*_ALWAYS, *modules})
    names = {name for some in owners if len(some) == 1 for name in some}
    names -= {"mlflow", "mlflow-skinny"}
    return [f"mlflow=={sys.modules['mlflow'].__version__}", *sorted(map(_pinned, names))]


@functools.cache
def _packages_by_module() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()


def _pinned(name: str) -> str:
    """One that came from a repository, a file or a directory is named by that, as pip does."""
    package = metadata.distribution(name)
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if origin and "conda" not in str(package.read_text("INSTALLER")):  # it notes where it was built
        url, inner = origin["url"], origin.get("subdirectory")
        if vcs := origin.get("vcs_info"):
            url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
        return f"{name} @ {redacted(url)}" + f"#subdirectory={inner}" * bool(inner)
    return f"{name}=={package.version.partition('+')[0]}"
