from .actor_critic import ActorCritic as ActorCritic
from .layers import FeatureEncoder as FeatureEncoder
from .layers import NatureCNN as NatureCNN
from .layers import mlp as mlp
from .trunk import NetworkConfig as NetworkConfig
from .trunk import Trunk as Trunk
