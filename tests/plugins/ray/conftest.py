"""One Ray cluster for all tests that need it. It talks to this machine alone."""

import functools
import logging
import signal
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A head node with one CPU, to which a test may add nodes."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")  # Or Ray asks which cloud it is on.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Or it probes a public address to learn its own.
        patch.setenv("RAY_worker_niceness", "0")  # Or the other tests starve the workers.
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        from ray.cluster_utils import Cluster

        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)  # If Ray was imported before.
        # A dead node is noticed within seconds.
        checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        head = {"include_dashboard": False, "no_monitor": True, "include_log_monitor": False, "_system_config": checks}
        started = Cluster(initialize_head=True, head_node_args=head, shutdown_at_exit=False)
        yield started
        started.shutdown()


@pytest.fixture(scope="module")
def ray_here(cluster):
    """This process joins the cluster. Runs pass their actors on, since a new one spends seconds importing torch."""
    import ray

    from graftrl_ray import crew

    def hire(**options):
        return idle.pop(0) if idle else really_hire(**options | {"num_cpus": 0})

    def dismiss(actors):
        ray.get([actor.call.remote("close") for actor in actors.values() if actor not in dead])
        idle[:0] = [actor for actor in actors.values() if actor not in dead]

    def kill(actor):
        dead.append(actor)
        really_kill(actor)

    idle, dead, really_hire, really_kill = [], [], crew._hire, ray.kill
    restore = functools.partial(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
    ray.init(cluster.address, logging_level=logging.ERROR)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(crew, "_hire", hire)
        patch.setattr(crew, "_dismiss", dismiss)
        patch.setattr(ray, "kill", kill)
        yield
    ray.shutdown()
    restore()
