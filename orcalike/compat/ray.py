"""`bigdl.orca.ray`."""

from orcalike.compat.context import OrcaRayContext

__all__ = ["OrcaRayContext"]
