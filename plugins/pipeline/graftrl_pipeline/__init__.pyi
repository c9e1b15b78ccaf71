from .pipeline import Pipeline as Pipeline
from .stream import Memory as Memory
from .stream import Stream as Stream
from .teaching import DAggerLearner as DAggerLearner
from .teaching import TeachingCollector as TeachingCollector
