import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from txstore.storage.parquet import decode_parquet, encode_parquet

ROWS = 20_000
B = pa.struct([("b", pa.int64())])


def with_dictionaries(table):
    data = bytes(encode_parquet(table, "name", "snappy"))
    assert decode_parquet(data, "name", "here") == table
    group = pq.read_metadata(pa.BufferReader(data)).row_group(0)
    columns = map(group.column, range(group.num_columns))
    return [each.path_in_schema for each in columns if each.has_dictionary_page]


def test_only_columns_that_repeat_themselves_get_a_dictionary():
    random = np.random.default_rng(0)
    table = pa.table(
        {
            "id": np.arange(ROWS),
            "cents": random.integers(10**6, size=ROWS),
            "shop": random.integers(2000, size=ROWS).astype(str),
            "tags": pa.array(
                [[("a", [{"b": 1}])]] * ROWS, pa.map_("string", pa.list_(pa.field("element", B)))
            ),
        }
    )
    nested = ["tags.key_value.key", "tags.key_value.value.list.element.b"]
    assert with_dictionaries(table) == ["shop", *nested]
    assert with_dictionaries(table.slice(0, 100)) == []
