"""Low-bit model weights, correct and fast on any hardware."""

import sys as _sys

__version__ = "0.1.0"

# The command's own help needs none of the package, and importing torch for it would take seconds.
_program = "".join(_sys.orig_argv[-len(_sys.argv) :][:1]).replace("\\", "/").rpartition("/")[2]
if _program not in ("qsdk", "qsdk.exe") or _sys.argv[1:] not in ([], ["--help"], ["--version"]):
    from qsdk._api import *  # noqa: F403
    from qsdk._api import __all__ as __all__
