"""The one place that tells the kinds of input apart."""

from typing import Any

from orcalike.checks import type_name
from orcalike.cluster.captures import is_instance, refuse_unshippable
from orcalike.errors import ArgumentError
from orcalike.feed.source import TableSource
from orcalike.feed.sources.creator import CreatorSource
from orcalike.feed.sources.spark import SparkSource

Source = TableSource | CreatorSource

_ACCEPTED = "a Spark DataFrame, or a function `data_creator(config, batch_size)`"


def as_source(data: Any, argument: str) -> Source:
    if is_instance(data, "pyspark.sql", "DataFrame"):
        return SparkSource(data, argument)
    refuse_unshippable(data, argument)
    if callable(data):
        return CreatorSource(data, argument)
    raise ArgumentError(f"`{argument}` is a {type_name(data)}. It must be {_ACCEPTED}.")
