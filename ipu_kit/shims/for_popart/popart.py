"""An import shim: where `sdk.emulate` has put this folder on the path, `popart` is `ipu_kit.emulator`."""

import sys

from ipu_kit import emulator

sys.modules[__name__] = emulator
