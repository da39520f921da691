import json
from contextlib import suppress

from dflash_shared.storage.sealed import is_sealed, sealed, unsealed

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
    assert is_sealed(content)
    assert not is_sealed(released)


def test_what_json_changes_is_no_damage():
    content = sealed({"by_k": {16: (1, 2), 2: float("nan")}}).encode()
    assert unsealed(content) == {"by_k": {"16": [1, 2], "2": None}}
