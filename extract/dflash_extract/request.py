"""What `dflash-extract run` was asked for, resolved against the target, and whether a store matches it."""

import hashlib
from functools import cached_property

from dflash_extract.checkpoint import Checkpoint
from dflash_extract.plan import anchor_layers
from dflash_extract.rows import require_file
from dflash_extract.settings import ExtractSettings
from dflash_extract.target import Target
from dflash_shared.devices import pick_device
from dflash_shared.errors import DFlashError
from dflash_shared.files import is_vacant
from dflash_shared.settings import require_same
from dflash_shared.store.layout import read_manifest


class Request:
    def __init__(self, settings: ExtractSettings) -> None:
        require_file(settings.data)
        self.device = pick_device(settings.device)
        self.checkpoint = checkpoint = Checkpoint(settings)
        self.layers = anchor_layers(settings.layers, checkpoint.num_layers)
        resolved = {
            "layers": self.layers,
            "top_k": min(settings.top_k, checkpoint.vocab_size),
            "max_length": min(settings.max_length, checkpoint.max_positions or settings.max_length),
        }
        self.settings = settings.model_copy(update=resolved)
        with settings.data.open("rb") as file:
            self.data_sha256 = hashlib.file_digest(file, "sha256").hexdigest()

    @cached_property
    def target(self) -> Target:
        """Loaded on first use, after every check that needs no weights."""
        return Target(self.checkpoint, self.layers, self.device)

    def check_destination(self) -> None:
        """The folder must be vacant, or a store that this very request began."""
        store, checkpoint = self.settings.store, self.checkpoint
        if is_vacant(store):
            return
        if not (store / "zarr.json").is_file():
            raise DFlashError(f"{store} exists and is not a store; choose a new or empty folder as --store")
        manifest = read_manifest(store)
        require_same(
            {"model": manifest.target.model, "revision": manifest.target.revision} | manifest.settings,
            {"model": checkpoint.name, "revision": checkpoint.revision} | self.settings.binding(),
            store,
            "--store",
        )
        if manifest.chat_template != checkpoint.template:
            raise DFlashError(f"{store} was made with another chat template; repeat it or choose another --store")
        if manifest.sources[0].sha256 != self.data_sha256:
            raise DFlashError(
                f"{store} was made from other data than {self.settings.data} holds; "
                "repeat its --data or choose another --store"
            )
