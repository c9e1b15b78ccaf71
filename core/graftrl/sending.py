"""A user's code as bytes, for a run's other processes. Checkpoints never hold these."""

import io
import marshal
import pickle
import types
from typing import Any

import cloudpickle


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Classes and functions of a script go by value. `pickle.loads` is the inverse of `pack`."""

    @classmethod
    def pack(cls, message: Any) -> bytes:
        file = io.BytesIO()
        cls(file, pickle.HIGHEST_PROTOCOL).dump(message)
        return file.getvalue()

    def reducer_override(self, item: Any) -> Any:
        if type(item) is types.CodeType:  # cloudpickle drops the file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(item),)
        return super().reducer_override(item)
