import json
import math

import pytest

from dflash_shared.storage.json_text import from_json, to_json


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf])
def test_a_number_that_is_not_finite_becomes_null_at_any_depth(number):
    value = {"a": number, "b": [1.5, (number, {"NaN": "-Infinity"})]}
    expected = '{"a":null,"b":[1.5,[null,{"NaN":"-Infinity"}]]}'
    assert to_json(value, separators=(",", ":")) == expected
    assert from_json(json.dumps(value)) == json.loads(expected)


def test_all_else_is_written_as_the_standard_library_writes_it():
    value = {"z": "NaN é \ud800", 4: [0.1, 1e300, 10**30, None, True], "path": range(2)}
    assert to_json(value, indent=2, default=str) == json.dumps(value, indent=2, default=str)
