"""BigDL Orca's TF2 API on orcalike: replace `bigdl.orca` with `orcalike.compat`.

Importing it makes `tf.keras` mean Keras 2, as Orca's programs expect.
"""

from orcalike.compat.context import OrcaContext, init_orca_context, stop_orca_context
from orcalike.compat.keras2 import choose_keras2

choose_keras2()

__all__ = ["OrcaContext", "init_orca_context", "stop_orca_context"]
