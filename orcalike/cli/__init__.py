"""The `orcalike` command."""
