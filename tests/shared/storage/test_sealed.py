import json
import math
from contextlib import suppress

import pytest

from dflash_shared.storage.sealed import from_json, has_seal, sealed, to_json, unsealed

VALUES = {"mask_token_id": 263, "score": 1.25, "name": "é", "files": {"a": [1, None]}}


def test_no_flipped_bit_and_no_cut_gives_other_values():
    content = sealed(VALUES, indent=2).encode()
    assert unsealed(content) == VALUES
    for place, byte in enumerate(content):
        flipped = [content[:place] + bytes([byte ^ 1 << bit]) + content[place + 1 :] for bit in range(8)]
        for damaged in [*flipped, content[:place]]:
            with suppress(ValueError):
                assert unsealed(damaged) == VALUES


def test_a_file_may_be_laid_out_anew_and_one_without_a_checksum_passes():
    content = json.dumps(json.loads(sealed(VALUES)), sort_keys=True, indent=8).encode()
    released = json.dumps(VALUES).encode()
    assert unsealed(content) == unsealed(released) == VALUES
    assert has_seal(from_json(content))
    assert not has_seal(from_json(released))


def test_what_json_changes_is_no_damage():
    content = sealed({"by_k": {16: (1, 2), 2: float("nan")}}).encode()
    assert unsealed(content) == {"by_k": {"16": [1, 2], "2": None}}


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf])
def test_a_number_that_is_not_finite_becomes_null_at_any_depth(number):
    value = {"a": number, "b": [1.5, (number, {"NaN": "-Infinity"})]}
    expected = '{"a":null,"b":[1.5,[null,{"NaN":"-Infinity"}]]}'
    assert to_json(value, separators=(",", ":")) == expected
    assert from_json(json.dumps(value)) == json.loads(expected)


def test_all_else_is_written_as_the_standard_library_writes_it():
    value = {"z": "NaN é \ud800", 4: [0.1, 1e300, 10**30, None, True], "path": range(2)}
    assert to_json(value, indent=2, default=str) == json.dumps(value, indent=2, default=str)
