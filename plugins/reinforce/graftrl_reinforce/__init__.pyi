from .reinforce import Reinforce as Reinforce
from .reinforce import ReinforceLearner as ReinforceLearner
from .tempered import Tempered as Tempered
from .tempered import TemperedActorCritic as TemperedActorCritic
