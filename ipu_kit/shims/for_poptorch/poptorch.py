"""An import shim: where `sdk.emulate` has put this folder on the path, `poptorch` is `ipu_kit.poptorch`."""

import sys

from ipu_kit import poptorch

for name in [name for name in sys.modules if name.startswith(poptorch.__name__)]:
    sys.modules[name.partition(".")[2]] = sys.modules[name]
