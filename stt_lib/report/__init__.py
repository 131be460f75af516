"""What notebooks import besides `stt_lib`. __init__.pyi lists the names, and docs/report.md describes them.

Each name is imported on first use, so a companion paper's directory can be deleted.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
