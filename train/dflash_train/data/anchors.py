from dflash_train.data.blocks import anchor_candidates as anchor_candidates  # SHIM
from dflash_train.data.blocks import sample_anchors as sample_anchors  # SHIM
