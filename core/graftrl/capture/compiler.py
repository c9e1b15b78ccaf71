"""Compiles a graph with AOTInductor, through a cache on disk."""

import contextlib
import hashlib
import logging
import os
import platform
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch import Tensor, fx

Program = Callable[[list[Tensor]], list[Tensor]]

_OPTIONS = {
    "fallback_random": True,  # Draw from torch's own stream, as eager code does.
    "aot_inductor.precompile_headers": False,  # They cost more to build than a run's few graphs save.
    "cpp.vec_isa_ok": True,  # Spares test compilations; a compiler that falls short fails on the real one.
}


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "graftrl"
    return Path(os.environ.get("GRAFTRL_CACHE") or default)


def layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def program(name: str, graph: fx.GraphModule, inputs: list[Tensor]) -> Program:
    """`graph` compiled for inputs laid out as these. The program checks nothing, and writes in place."""
    if any(tensor.is_cuda for tensor in inputs):
        from graftrl.capture import cuda_graph

        return cuda_graph.Program(name, graph)
    path = cache_folder() / f"{_key(graph, inputs)}.pt2"
    if path.exists():
        with contextlib.suppress(RuntimeError):  # A damaged entry is compiled again.
            return _load(path)
    logging.getLogger("graftrl").info("graftrl: compiling %s; later runs find it in the cache.", name)
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch, quietly(), torch.no_grad():
        built = Path(scratch) / path.name
        exported = torch.export.export(graph, tuple(inputs), strict=False)
        torch._inductor.aoti_compile_and_package(exported, package_path=str(built), inductor_configs=dict(_OPTIONS))
        built.replace(path)
    return _load(path)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide torch's remarks on its own internals, and keep its trial runs off the random stream."""
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        yield


def _load(path: Path) -> Program:
    # `aoti_load_package` makes this same loader, after seconds spent probing the compiler.
    run: Program = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, -1).run
    return run


def _key(graph: fx.GraphModule, inputs: list[Tensor]) -> str:
    machine = platform.platform(), sorted(torch.cpu.get_capabilities().items()), torch.get_num_threads()
    digest = hashlib.sha256(repr((torch.__version__, machine, _OPTIONS, [layout(t) for t in inputs])).encode())
    for module in graph.modules():
        if isinstance(module, fx.GraphModule):
            digest.update(module.code.encode())
            for node in module.graph.find_nodes(op="get_attr"):
                if isinstance(constant := getattr(module, node.target), Tensor):
                    digest.update(repr((layout(constant), constant.tolist())).encode())
    return digest.hexdigest()[:32]
