from .ppo import PPO as PPO
from .ppo import PPOLearner as PPOLearner
