from dflash_extract.calibrate.fitting import _remainder_shape as _remainder_shape  # SHIM
from dflash_extract.calibrate.fitting import fit_principal as fit_principal  # SHIM
from dflash_extract.calibrate.fitting import leading_components as leading_components  # SHIM
from dflash_extract.calibrate.fitting import share_bytes as share_bytes  # SHIM
