"""What needs a GPU is skipped without one."""

import pytest
import torch

import graftrl
from graftrl import GraftError, hardware, tree

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

REPLAY = {"learning_starts": 32, "batch_size": 16, "capacity": 100, "iteration_steps": 32, "n_step": 2}
RUNS = {
    "vpg": ("CartPole-v1", {"episodes": 2, "num_envs": 2}),
    "ppo": ("CartPole-v1", {"num_envs": 2, "rollout_steps": 16, "batch_size": 8, "epochs": 2}),
    "dqn": ("CartPole-v1", REPLAY | {"sampler": "prioritized"}),
    "sac": ("Pendulum-v1", REPLAY),
    "td3": ("Pendulum-v1", REPLAY),
}


def small(algorithm, **chosen):
    env, settings = RUNS[algorithm]
    return graftrl.make(algorithm, env, **{"steps": 128, "hidden": 8, "seed": 0, "quiet": True} | settings | chosen)


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(GraftError, match="device=cuda:99, but torch finds"):
        small("dqn", device="cuda:99")


def test_auto_keeps_small_networks_on_the_cpu():
    assert small("sac").context.device.type == "cpu"


@needs_gpu
def test_auto_takes_large_networks_and_convolutions_to_the_gpu():
    assert small("sac", hidden=(256, 256)).context.device.type == "cuda"
    assert hardware.best_device(torch.nn.Conv2d(1, 1, 1)).type == "cuda"


@needs_gpu
@pytest.mark.parametrize("algorithm", RUNS)
def test_cuda_graphs_give_what_eager_code_does(algorithm):
    eager, recorded = (small(algorithm, device="cuda", accelerate=mode).train() for mode in ("off", "on"))
    assert recorded.learner.updates == eager.learner.updates > 1
    torch.testing.assert_close(recorded.module.state_dict(), eager.module.state_dict(), atol=1e-4, rtol=1e-3)


@needs_gpu
def test_replay_lies_on_the_device():
    buffer = small("sac", device="cuda").train().buffer
    assert all(tensor.is_cuda for tensor in [*buffer.table.blocks, *tree.leaves(buffer.sample()[0])])


@needs_gpu
@pytest.mark.parametrize("algorithm", RUNS)
@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_checkpoint_moves_between_devices(algorithm, first, second, tmp_path):
    before = small(algorithm, device=first, steps=400, out=tmp_path).train(until=64)
    after = graftrl.load(tmp_path, device=second, quiet=True)
    torch.testing.assert_close(
        after.module.state_dict(), before.module.state_dict(), atol=0, rtol=0, check_device=False
    )
    assert after.train().learner.updates > before.learner.updates
    assert all(parameter.device.type == second for parameter in after.learner.parameters())
