"""Dates and timestamps, which each engine hands over in a unit and a time zone of its own."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.errors import DataError

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_ISO = r"^\d{4}-\d\d-\d\d([T ][\d:.]+(Z|[+-][\d:]+)?)?$"
_ENDS_IN_A_ZONE = r":\d\d(\.\d+)?(Z|[+-]\d\d(:?\d\d)?)$"


def as_in_training(values: pa.Array, form: pa.DataType, zone: str | None) -> pa.Array:
    """Gives dates, timestamps or ISO text the type `form`. Clock times are those of `zone`."""
    if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
        return _parsed(values, form, zone)
    if pa.types.is_date(values.type):
        values = values.cast(pa.timestamp("s"))
    own, wanted = values.type.tz, getattr(form, "tz", None)
    if own and not wanted:
        values = _clock_times(values, zone or own)
    elif wanted and not own:
        values = _instants(values, wanted if wanted != "UTC" else zone or wanted)
    if pa.types.is_date(form):
        return values.cast(form, safe=False)
    if _PER_SECOND[form.unit] < _PER_SECOND[values.type.unit]:  # a cast would round towards 1970
        ticks = _ticks(values) // (_PER_SECOND[values.type.unit] // _PER_SECOND[form.unit])
        return pa.array(ticks, mask=_is_null(values)).cast(form)
    return values.cast(form)


def as_numbers(values: pa.Array, *, whole: bool) -> np.ndarray:
    """Days since 1970 for a date, seconds since then for a timestamp, and else its seconds."""
    if pa.types.is_date(values.type):
        return _ticks(values.cast(pa.date32()).cast(pa.int32()))
    per_second = _PER_SECOND[values.type.unit]
    seconds, rest = np.divmod(_ticks(values), per_second)
    return seconds if whole else seconds + rest / per_second


def from_number(number: float, kind: pa.DataType) -> pa.Scalar:
    if pa.types.is_date(kind):
        return pa.scalar(int(number), pa.date32()).cast(kind)
    return pa.scalar(round(number * _PER_SECOND[kind.unit]), kind)


def _parsed(texts: pa.Array, form: pa.DataType, zone: str | None) -> pa.Array:
    is_other = pc.invert(pc.match_substring_regex(texts, _ISO)).fill_null(False)
    if is_other.true_count:
        example = texts.filter(is_other)[0].as_py()[:100]
        raise DataError(
            f"it held times in training, and {example!r} is not written like '2026-01-05 09:00:00'",
            bad_rows=is_other.to_numpy(zero_copy_only=False),
        )
    has_zone = pc.match_substring_regex(texts, _ENDS_IN_A_ZONE)
    unit = "ns" if pc.match_substring_regex(texts, r"\.\d{7}").true_count else "us"
    instants = pc.if_else(has_zone, texts, None).cast(pa.timestamp(unit, "UTC"))
    others = pc.if_else(has_zone, None, texts).cast(pa.timestamp(unit))
    return pc.coalesce(*(as_in_training(part, form, zone) for part in (instants, others)))


# These two use pandas, whose rules for zones are those by which Spark makes its clock times.
def _clock_times(instants: pa.Array, zone: str) -> pa.Array:
    return pa.array(instants.to_pandas().dt.tz_convert(zone).dt.tz_localize(None))


def _instants(clock_times: pa.Array, zone: str) -> pa.Array:
    local = clock_times.to_pandas().dt.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    instants = pa.array(local.dt.tz_convert("UTC"))
    if instants.null_count > clock_times.null_count:
        rows = _is_null(instants) & ~_is_null(clock_times)
        raise DataError(
            f"the clocks in {zone} show {clock_times.filter(rows)[0]} twice or never. Give the "
            "column a time zone. In Spark, pass the DataFrame itself, or set "
            "`spark.sql.session.timeZone` to UTC",
            bad_rows=rows,
        )
    return instants


def _ticks(values: pa.Array) -> np.ndarray:
    return values.cast(pa.int64()).fill_null(0).to_numpy()


def _is_null(values: pa.Array) -> np.ndarray:
    return values.is_null().to_numpy(zero_copy_only=False)
