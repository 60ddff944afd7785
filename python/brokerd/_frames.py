"""polars frames and series as Arrow arrays, whose buffers travel out of band.

They are converted column by column. For a whole frame polars would use its thread pool, and that
hangs in a forked child.
"""

import contextlib
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

# For a column below this size, polars' own pickle is as quick as the conversion.
_SMALL_BYTES = 16 << 10

# What each string has beside its text, which polars leaves out of its estimate.
_STRING_VIEW_BYTES = 16


@functools.cache
def reducers() -> dict[type, Callable[[Any], Any]]:
    import polars

    if importlib.util.find_spec("pyarrow") is None or not hasattr(polars, "CompatLevel"):
        return {}
    return {polars.DataFrame: _reduce_frame, polars.Series: _reduce_series}


def _reduce_frame(frame: Any) -> Any:
    if frame.estimated_size() <= _SMALL_BYTES * frame.width:
        return frame.__reduce_ex__(5)
    return type(frame), (frame.to_dict(),)


def _reduce_series(series: Any) -> Any:
    import polars
    import pyarrow

    dtype = series.dtype
    if series.estimated_size() > _SMALL_BYTES and dtype != polars.Object:
        # Arrow lacks some types, such as integers of 128 bits.
        with contextlib.suppress(pyarrow.ArrowException):
            return _rebuild_series, (list(map(_to_arrow, series.get_chunks())), series.name, dtype)
    # With several chunks, polars' own pickle would use the thread pool too.
    return series.rechunk().__reduce_ex__(5)


def _to_arrow(chunk: Any) -> Any:
    import polars
    import pyarrow

    size = chunk.estimated_size()
    if chunk.dtype in (polars.String, polars.Binary):
        size += len(chunk) * _STRING_VIEW_BYTES
    array = chunk.to_arrow(compat_level=polars.CompatLevel.newest())
    if array.get_total_buffer_size() <= size * 1.25:
        return array
    # It is a slice, which Arrow would send with the buffers that it was cut from. Concatenating
    # copies only what is in use, provided that strings are in the older layout.
    return pyarrow.concat_arrays([chunk.to_arrow(compat_level=polars.CompatLevel.oldest())])


def _rebuild_series(chunks: list[Any], name: str, dtype: Any) -> Any:
    import polars

    series, *others = (polars.Series(name, chunk, dtype) for chunk in chunks)
    for other in others:
        series.append(other)
    return series
