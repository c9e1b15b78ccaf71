"""Looking at runs and shipping them: TensorBoard, stopping rules, plots, video, ONNX and tuned settings."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
