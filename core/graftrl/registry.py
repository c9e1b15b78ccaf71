"""The installed plugins and the parts that they register. Nothing here imports torch."""

import functools
import pkgutil
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from graftrl import hooks
from graftrl.errors import GraftError, suggest


@dataclass
class Plugin:
    name: str
    package: str
    version: str
    error: str | None = None

    @property
    def key(self) -> str:
        return f"{self.package}/{self.name}"

    def blame(self, error: BaseException) -> None:
        self.error = f"{type(error).__name__}: {error}"


@dataclass(frozen=True)
class Entry:
    """One registered part."""

    kind: str
    name: str
    target: str
    package: str

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) for text in (self.kind, self.name, self.target)):
            raise GraftError(f'the {self.kind} {self.name!r} must be registered as text, "module:Class"')

    def is_called(self, name: str) -> bool:
        return name.lower() in (self.name.lower(), self.full_name.lower())

    @property
    def full_name(self) -> str:
        return f"{self.package}/{self.name}"

    def load(self) -> Any:
        try:
            return pkgutil.resolve_name(self.target)
        except (ImportError, AttributeError) as error:
            raise GraftError(f"The {self.kind} {self.full_name!r} cannot be imported: {error}") from error


class Registry:
    """Loads each plugin by itself, since pluggy's own loader stops at the first broken one."""

    def __init__(self) -> None:
        self.manager = pluggy.PluginManager("graftrl")
        self.manager.add_hookspecs(hooks)
        self.plugins: list[Plugin] = []
        self.entries: list[Entry] = []
        for point in sorted(entry_points(group="graftrl"), key=_rank):
            self._add(point)

    def _add(self, point: EntryPoint) -> None:
        assert point.dist is not None
        plugin = Plugin(point.name, point.dist.name, point.dist.version)
        self.plugins.append(plugin)
        try:
            module = point.load()
            if (wanted := getattr(module, "graftrl_api", hooks.API_VERSION)) != hooks.API_VERSION:
                raise GraftError(f"it needs plugin API {wanted}, and this graftrl has {hooks.API_VERSION}")
            self.manager.register(module, plugin.key)
            self.manager.check_pending()
            self.entries += [
                Entry(kind, name, target, plugin.package)
                for parts in self.hook_of(plugin, "graftrl_parts")()
                for kind, targets in parts.items()
                for name, target in targets.items()
            ]
        except (Exception, SystemExit) as error:
            plugin.blame(error)
            if self.manager.has_plugin(plugin.key):
                self.manager.unregister(name=plugin.key)

    def hook_of(self, plugin: Plugin, hook: str) -> pluggy.HookCaller:
        """Calls this plugin alone, so that a failure can be laid at its door."""
        return self.manager.subset_hook_caller(hook, self.manager.get_plugins() - {self.manager.get_plugin(plugin.key)})

    def find(self, kind: str, name: str) -> Entry:
        """The part called `name` or `package/name`."""
        entries = [entry for entry in self.entries if entry.kind == kind]
        found = [entry for entry in entries if entry.is_called(name)]
        if len(found) > 1:
            claims = " or ".join(repr(entry.full_name) for entry in found)
            raise GraftError(f"Several packages have a part called {name!r}. Write {claims}.")
        if not found:
            broken = "".join(f"\nThe plugin {p.name!r} is broken: {p.error}" for p in self.plugins if p.error)
            package, advice = name.rpartition("/")[0], suggest(name, (entry.name for entry in entries))
            if package and package.lower() not in (plugin.package.lower() for plugin in self.plugins):
                advice = f"No package {package!r} with a plugin is installed."
            raise GraftError(f"Unknown {kind} {name!r}. {advice}{broken}")
        return found[0]

    def name_of(self, kind: str, part: type) -> str | None:
        """The full name under which a class is registered, if it is."""
        target = f"{part.__module__}:{part.__qualname__}"
        for entry in self.entries:
            # A plugin may register the name that its package exports, rather than the defining module's.
            module, _, name = entry.target.partition(":")
            near = name == part.__qualname__ and target.startswith(module)
            if entry.kind == kind and near and entry.load() is part:
                return entry.full_name
        return None


def _rank(point: EntryPoint) -> tuple[bool, str, str]:
    """The bundled plugins come first, so that no other can take the name of one of their commands or options."""
    return point.dist is None or point.dist.name != "graftrl", point.name, point.value


@functools.cache
def registry() -> Registry:
    return Registry()
