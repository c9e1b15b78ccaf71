from .appo import APPO as APPO
from .appo import APPOLearner as APPOLearner
from .appo import vtrace as vtrace
from .asynchronous import Asynchronous as Asynchronous
from .cluster import RayCluster as RayCluster
from .collector import WorkerCollector as WorkerCollector
