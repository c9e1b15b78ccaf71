from .vpg import VPG as VPG
from .vpg import VPGLearner as VPGLearner
