"""`--like`: the anchor layers of an existing drafter."""

import json

from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.drafter_files import (
    CONFIG_FILE,
    RUN_FILE,
    RUN_VERSION,
    drafter_folder,
    published_keys,
    require_shape,
)
from dflash_shared.errors import DFlashError
from dflash_shared.settings import require_version, shown


def layers_like(drafter: str, asked: list[int] | None, pretrained: PretrainedTarget) -> list[int]:
    with drafter_folder(drafter, (RUN_FILE, CONFIG_FILE).__contains__) as folder:
        if (folder / RUN_FILE).is_file():
            try:
                run = json.loads((folder / RUN_FILE).read_bytes())
                require_version(run["format_version"], RUN_VERSION, drafter)
                layers, target = run["drafter"]["layers"], run["target"]
                shape = target["width"], target["vocab_size"], target["num_layers"]
            except (ValueError, LookupError, TypeError):
                raise DFlashError(f"{folder / RUN_FILE} does not describe a run; give another --like") from None
        else:
            keys = published_keys(folder)
            layers = keys["target_layer_ids"]
            shape = keys["hidden_size"], keys.get("vocab_size"), keys.get("num_target_layers")
    own = pretrained.text_config.hidden_size, pretrained.vocab_size, pretrained.num_layers
    require_shape(f"--like {drafter}", shape, pretrained.name, own)
    if not all(0 <= layer <= pretrained.num_layers - 2 for layer in layers):
        raise DFlashError(
            f"--like {drafter} reads layers {shown(layers)} and {pretrained.name} can give 0 to "
            f"{pretrained.num_layers - 2}; use the drafter's own target"
        )
    return sorted({*layers, *(asked or ())})
