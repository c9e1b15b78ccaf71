from .dqn import DQN as DQN
from .dqn import DQNLearner as DQNLearner
from .dqn import DQNModule as DQNModule
