"""An import shim: where `sdk.emulate` has put this folder on the path, `popart` is `ipu_kit.emulator`."""

import sys

from ipu_kit import emulator
from ipu_kit.runtime import first_compile

if first_compile.is_asked():
    from ipu_kit.runtime.popart_programs import stop_at_first_session

    stop_at_first_session()

sys.modules[__name__] = emulator
