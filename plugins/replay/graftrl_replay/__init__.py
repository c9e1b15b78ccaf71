"""Replay buffers for items of any type, for tensors, and for an algorithm's transitions."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
