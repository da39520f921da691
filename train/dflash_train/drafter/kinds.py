"""The kinds of drafter that `--drafter` chooses among.

A new kind is one file in this folder and one entry in `settings.DRAFTER_CLASSES`. The file holds a subclass of
`model.Drafter`, which adds its own weights in `__init__` and draws them in `initialise`. They should start with no
effect, so that `--init` from a plain DFlash loses nothing. The rest of the package reaches the class in four places:

    kind        A `Kind` record of facts: its published names and config keys, its engines, its settings.
    losses      Training: each labelled slot's loss.
    drafting    Replay: how the drafter's outputs become drafted tokens.
    own_lm_head Both: the target's LM head with any columns that the kind adds. Only DSpark has some.

Each method defaults to what DFlash does, and `model` describes the records that go in and out. To change the
layers too, pass a subclass of `Layer` to `Drafter.__init__`, as DFlash2 does, or override `through_layers`, as DSpine
does. Sizes that no other kind has go in `DrafterConfig.extras`. tests/train/drafter/toy.py is a small, complete
example. LiLiCorr is a large one, with a network of its own that drafts from a `Lattice`.
"""

import pkgutil

from dflash_train.drafter.model import Drafter
from dflash_train.settings import DRAFTER_CLASSES

DRAFTERS: dict[str, type[Drafter]] = {name: pkgutil.resolve_name(path) for name, path in DRAFTER_CLASSES.items()}
