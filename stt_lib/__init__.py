"""Training-free composed retrieval. __init__.pyi lists the public names, and docs/python.md describes them.

Each name is imported on first use, so that `stt --help` does not wait for torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
