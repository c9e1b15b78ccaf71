from .exporting import export as export
from .plotting import plot as plot
from .stopping import StopAfter as StopAfter
from .stopping import StopAtReturn as StopAtReturn
from .stopping import StopOnPlateau as StopOnPlateau
from .tensorboard import TensorBoard as TensorBoard
from .video import film as film
