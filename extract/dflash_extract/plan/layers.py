from dflash_extract.plan.request import anchor_layers as anchor_layers  # SHIM
