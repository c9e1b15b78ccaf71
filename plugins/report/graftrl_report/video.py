"""Films an episode of an evaluation."""

import contextlib
import inspect
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import graftrl
from graftrl import GraftError
from graftrl_report import extras, output

ENCODINGS: dict[str, dict[str, Any]] = {
    ".mp4": {"quality": 7, "output_params": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"]},  # H.264 needs even sides.
    ".gif": {
        "codec": "gif",
        "quality": None,
        "pix_fmt_out": "pal8",
        "output_params": ["-vf", "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"],
    },
}


class Camera(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Sends each frame of the env's first episode to an encoder, so that memory stays flat."""

    def __init__(self, env: gymnasium.Env[Any, Any], file: Path) -> None:
        super().__init__(env)
        if env.render_mode != "rgb_array":
            raise GraftError(
                f"To be filmed, an env needs render_mode='rgb_array', and this one has {env.render_mode!r}. "
                "Let the function that makes it take `render_mode`."
            )
        self._file = file
        self._encoder: Generator[None, Any, None] | None = None
        self._over = False
        self.steps, self.score = 0, 0.0

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(**options)
        if not self._over:
            self._shoot()
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        result = _, reward, terminated, truncated, _ = self.env.step(action)
        if not self._over:
            self._shoot()
            self.steps, self.score, self._over = self.steps + 1, self.score + float(reward), terminated or truncated
        return result

    def _shoot(self) -> None:
        import imageio_ffmpeg

        try:
            frame = np.ascontiguousarray(self.env.render())
        except (gymnasium.error.Error, NotImplementedError) as error:
            raise GraftError(f"The env cannot draw itself: {error!r}") from error
        if frame.dtype != np.uint8 or frame.shape[2:] != (3,):
            raise GraftError(f"The env's frames are {frame.dtype} {list(frame.shape)}, not uint8 [H, W, 3].")
        if self._encoder is None:
            settings = ENCODINGS[self._file.suffix] | {"fps": self.metadata.get("render_fps") or 30}
            self._encoder = imageio_ffmpeg.write_frames(self._file, frame.shape[1::-1], macro_block_size=1, **settings)
            self._encoder.send(None)
        self._encoder.send(frame)

    def finish(self) -> None:
        if self._encoder is not None:
            self._encoder.close()


def film(path: str | Path, out: str | Path, *, episodes: int = 1, **options: Any) -> graftrl.Evaluation:
    """`graftrl.evaluate`, with one of its episodes written to `out`, an .mp4 or .gif file."""
    with filming(out, options | {"path": path, "episodes": episodes}) as arguments:
        return graftrl.evaluate(**arguments)


@contextlib.contextmanager
def filming(out: str | Path, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Change the `arguments` of `graftrl.evaluate` so that its first env is filmed."""
    extras.require("video", "imageio_ffmpeg")
    cameras: list[Camera] = []
    with output.replacing(out, list(ENCODINGS)) as scratch, contextlib.ExitStack() as closing:

        def watched(env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
            if cameras:
                return env
            if not isinstance(env, gymnasium.Env):
                raise GraftError("A vector env cannot be filmed. Give a single one, as env=...")
            cameras.append(Camera(env, scratch))
            closing.callback(cameras[0].finish)
            return cameras[0]

        class Filming(_collector(arguments)):  # type: ignore[misc]
            def setup(self) -> None:
                config = self.config
                changes = {"wrappers": (*config.wrappers, watched), "vector": "sync"}
                if _takes_render_mode(config.eval_env or config.env):
                    changes["env_kwargs"] = config.env_kwargs | {"render_mode": "rgb_array"}
                self.config: Any = config.model_copy(update=changes)
                super().setup()

        yield arguments | {"collector": Filming}
    graftrl.notify(f"wrote {out}: an episode of {cameras[0].steps:,} steps, with a return of {cameras[0].score:,.2f}.")


def _collector(arguments: dict[str, Any]) -> Any:
    saved = graftrl.open_checkpoint(Path(arguments["path"]).expanduser(), arguments.get("checkpoint", "last"))
    with graftrl.references.only(None if arguments.get("trust") or "collector" in arguments else ()):
        kind = graftrl.settings.find_class("collector", arguments.get("collector", saved["settings"]["collector.type"]))
    if not issubclass(kind, graftrl.GymCollector):
        raise GraftError(f"Only Gymnasium envs can be filmed, and this run's collector is {kind.__name__}.")
    return kind


def _takes_render_mode(env: Any) -> bool:
    if not callable(env):
        return isinstance(env, str)
    parameters = inspect.signature(env).parameters.values()
    return any(given.name == "render_mode" or given.kind is given.VAR_KEYWORD for given in parameters)
