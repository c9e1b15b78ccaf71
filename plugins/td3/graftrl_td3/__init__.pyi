from .td3 import TD3 as TD3
from .td3 import TD3Learner as TD3Learner
from .td3 import TD3Module as TD3Module
