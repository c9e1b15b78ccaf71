"""This process's connection to Ray, which its runs share. The last to leave ends what the first began."""

import contextlib
import logging
import os
import secrets
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from graftrl import GraftError
from graftrl_ray.environment import environment

CONNECT_SECONDS = 10


class _Session:
    def __init__(self) -> None:
        self.users = 0
        self.address: str | None = None
        self.local = False
        """Whether Ray was started here. Otherwise it is somebody's cluster."""
        self.ending = contextlib.ExitStack()


_session = _Session()


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[bool]:
    """Within the block there is a Ray: the caller's own, the one at `address`, or a new one. Says if it is ours."""
    session = _session
    if not ray.is_initialized():
        session.ending = _begin(address)
        session.address, session.local = address, address is None
    elif session.users and address != session.address:
        raise GraftError("Another run of this process is on another cluster, and Ray allows one. Close it first.")
    elif not session.users:
        if address not in (None, "auto", theirs := ray.get_runtime_context().gcs_address):
            raise GraftError(f"This process is connected to the Ray at {theirs}, so it cannot use address={address}.")
        session.address, session.local = address, False
    session.users += 1
    try:
        yield session.local
    finally:
        session.users -= 1
        if not session.users:
            session.ending.close()


def _begin(address: str | None) -> contextlib.ExitStack:
    with contextlib.ExitStack() as ending, _process_kept():
        if address is None:
            home = ending.enter_context(tempfile.TemporaryDirectory(prefix="graftrl-ray-"))
            # Ray keeps the first token that it sees, and this one must not be tried on another cluster.
            forget_token = AuthenticationTokenLoader.instance().reset_cache
            ending.callback(forget_token)
            ending.callback(ray.shutdown, wait_for_processes=True)
            with _loopback_only(Path(home)):
                forget_token()
                ray.init("local", num_cpus=0, include_dashboard=False, logging_level=logging.ERROR)
        else:
            ending.callback(ray.shutdown)
            try:
                _knock(address)
                ray.init(address, logging_level=logging.ERROR)
            except (OSError, ValueError) as error:
                raise GraftError(f"Cannot connect to Ray at address={address}: {error}") from None
        return ending.pop_all()


def _knock(address: str) -> None:
    """Ray would try for minutes where nothing listens."""
    if address == "auto":
        return
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if not host or not port.isdigit() or int(port) > 65535:
        raise ValueError("write HOST:PORT, or auto for a cluster that this machine belongs to")
    socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()


@contextlib.contextmanager
def _loopback_only(home: Path) -> Iterator[None]:
    """Ray's processes, started in this block, talk to this machine alone.

    Left to itself Ray probes a public address to learn its own and binds to that, reports usage, and even
    with reports off asks metadata addresses which cloud it is on, unless HOME holds a cluster's config.
    """
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    variables = {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # Python finds the user's packages through HOME.
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # Loopback is open to the machine's other users.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # At Ray's 15 they starve on a busy machine, while the run waits for them.
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
    }
    # This process read the last of those when it imported Ray.
    with environment(variables), mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextlib.contextmanager
def _process_kept() -> Iterator[None]:
    """`ray.init` takes over SIGTERM and `breakpoint`, and leaves the process group to which a shell sends Ctrl-C."""
    with contextlib.ExitStack() as undoing:
        undoing.enter_context(environment({"PYTHONBREAKPOINT": ""}))
        if (
            threading.current_thread() is threading.main_thread()
            and (handler := signal.getsignal(signal.SIGTERM)) is not None
        ):
            undoing.callback(signal.signal, signal.SIGTERM, handler)
        if os.name == "posix" and os.getpgrp() != os.getpid():
            undoing.callback(os.setpgid, 0, os.getpgrp())
        yield
