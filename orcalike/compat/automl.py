"""`bigdl.orca.automl`, which has no counterpart here."""

raise ImportError(
    "Orca's AutoML is not in orcalike.compat. Use `orcalike.AutoEstimator`, with `ray.tune` in "
    "place of `hp`; docs/migration.md shows both side by side."
)
