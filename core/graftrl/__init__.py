"""Reinforcement learning for people who write their own algorithms."""

import lazy_loader

# The public names are listed in __init__.pyi and imported on first use, so that this import loads no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
