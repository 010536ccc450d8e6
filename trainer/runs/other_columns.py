"""The source table's other columns, in a run's label tables and in what is exported from them."""

import json

import pyarrow as pa

from winnow.data_pipelines.sources.sheet import LABEL_NAMES, PATH_NAMES, plain_name

_NAMES = b"other_columns"  # in the schema's metadata
# Columns that review and export add, and those that would rival them when an export is read back.
_RESERVED = ("split", "set", "subset", "settled", "decidedby", "heldout", *PATH_NAMES, *LABEL_NAMES)


def with_other_columns(table: pa.Table, others: pa.Table) -> pa.Table:
    """`others` has a row for each sample id. A name that is taken gets `source_` before it."""
    if not others.num_columns:
        return table
    taken, names = {*map(plain_name, table.column_names), *_RESERVED}, []
    for name, column in zip(others.column_names, others.take(table["sample_id"]).columns, strict=True):
        while plain_name(name) in taken:
            name = f"source_{name}"
        taken.add(plain_name(name))
        names.append(name)
        table = table.append_column(name, column)
    return table.replace_schema_metadata({_NAMES: json.dumps(names)})


def other_column_names(saved: pa.Table) -> list[str]:
    """Of a label table as the run saved it."""
    return json.loads((saved.schema.metadata or {}).get(_NAMES, "[]"))
