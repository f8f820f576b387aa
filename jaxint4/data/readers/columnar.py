"""The rows of Parquet files, DataFrames, Arrow tables and Hugging Face datasets."""

import collections
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxint4.data.readers.text_files import check_size

_ROWS_AT_ONCE = 256


def is_columnar(data: Any) -> bool:
    """Checks attributes, so that none of those libraries is imported."""
    names = "collect_schema", "column_names", "columns"
    return not isinstance(data, Mapping) and any(hasattr(data, name) for name in names)


def table_records(table: Any) -> Iterator[Any]:
    if hasattr(table, "sink_parquet"):  # a LazyFrame of Polars
        table = table.collect()
    elif hasattr(table, "with_format"):  # a dataset may be set to yield arrays or tables
        table = table.with_format(None)
    names = getattr(table, "column_names" if hasattr(table, "column_names") else "columns")
    _check_names([] if names is None else list(names))
    if hasattr(table, "itertuples"):  # pandas
        filled = table.astype(object).where(table.notna(), None)
        rows = (dict(zip(names, x, strict=True)) for x in filled.itertuples(False, None))
    elif hasattr(table, "iter_rows"):  # Polars
        rows = table.iter_rows(named=True)
    elif hasattr(table, "to_pylist"):  # Arrow
        starts = range(0, len(table), _ROWS_AT_ONCE)
        rows = (row for at in starts for row in table.slice(at, _ROWS_AT_ONCE).to_pylist())
    else:
        rows = table
    return map(_record, rows)


def parquet_records(path: Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError(
            f"Reading {path} needs pyarrow. Install it, or jaxint4's extra [parquet]."
        ) from None
    check_size(path)
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            _check_names(file.schema_arrow.names)
            for batch in file.iter_batches(_ROWS_AT_ONCE):
                yield from map(_record, batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from error


def unboxed(row: Any) -> Any:
    """Converts the NumPy arrays and numbers in a row to Python's lists and numbers."""
    if not isinstance(row, Mapping):
        return row
    return {name: _without_nulls(x) if hasattr(x, "tolist") else x for name, x in row.items()}


def _check_names(names: list[Any]) -> None:
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f"Two columns are named {twice[0]!r}.")


def _record(row: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Drops the null fields that Arrow adds to give a column's objects one schema."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
