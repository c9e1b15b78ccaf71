from .sac import SAC as SAC
from .sac import SACLearner as SACLearner
from .sac import SACModule as SACModule
