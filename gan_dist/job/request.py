"""What the user asked for, from a command line or from `fit`, before the model is known."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gan_dist.errors import UsageError
from gan_dist.protocol import registry, trust
from gan_dist.run_storage.folder import RunFolder
from gan_dist.run_storage.published.suffixes import has_suffix
from gan_dist.runtime.launcher import detect, refuse_pytorch_launchers
from gan_dist.settings import migration
from gan_dist.settings.files import RunConfig, is_run_config, read_config
from gan_dist.settings.schema import annotations, check
from gan_dist.settings.training import Settings


@dataclass(frozen=True)
class Request:
    values: Callable[[type, bool], Mapping[str, Any]]
    """Returns the unchecked values for a settings class. Its bool says whether to refuse names that the class lacks."""
    model_class: Any = None

    def layers(self, schema: type, strict: bool = True) -> tuple[dict[str, Any], dict[str, Any]]:
        """The checked values of the settings file and of the flags."""

        def checked(values: Mapping[str, Any], origin: str | None) -> dict[str, Any]:
            known = annotations(schema)
            values = migration.of_config(schema, values) if isinstance(values, RunConfig) else values
            result = check(schema, {name: v for name, v in values.items() if strict or name in known}, origin)
            return result | ({"model": registry.canonical(result["model"])} if "model" in result else {})

        flags = checked(self.values(schema, strict), None)
        path = flags.get("config")
        return checked(read_config(path), path) if path else {}, flags

    def with_values(self, **values: Any) -> "Request":
        """This request as if these flags had been given too."""
        return Request(lambda schema, strict: {**self.values(schema, strict), **values}, self.model_class)

    def given(self) -> dict[str, Any]:
        """The given settings that every model has."""
        return self.given_in(Settings)

    def given_in(self, schema: type) -> dict[str, Any]:
        file, flags = self.layers(schema, strict=False)
        return file | flags

    @property
    def model(self) -> str | None:
        """The model that the user named, or None if they named none or auto."""
        return None if (name := self.given().get("model")) == registry.AUTO else name

    @property
    def trusts_code(self) -> bool:
        """A file cannot vouch for code, so only the flag counts."""
        return bool(self.layers(Settings, strict=False)[1].get("trust_code"))

    def named_model(self, name: str, folder: RunFolder) -> str | trust.Code:
        """What to load for the model that the user named. A run's config.toml names a file on that run's word alone."""
        if not registry.is_file(name):
            return name
        flags = self.layers(Settings, strict=False)[1]
        if "model" not in flags and (config := flags.get("config")):
            beside = RunFolder(Path(config).expanduser().parent)
            if is_run_config(Path(config).expanduser()) or beside.checkpoints() or beside.metrics.exists():
                return trust.of_run(name, beside, self.trusts_code, prefer_original=True)
        return trust.named(Path(name), folder, self.trusts_code)

    def general(self) -> dict[str, Any]:
        """Like `given`, with the default run folder filled in."""
        given = self.given()
        if given.get("out") == "":
            raise UsageError("--out is empty. Give a folder for the run.")
        name = registry.short_name(given.get("model", Settings.model))
        if "model" not in given and has_suffix(source := Path(given.get("init_from") or "")):
            name = source.stem  # not the model that it holds: the same command must resume once the file is gone
        given.setdefault("out", str(Path("runs", name)))
        return given

    def ranks_to_start(self) -> int:
        """How many ranks --workers asks this process to start; 0 if it is to train by itself."""
        given, launch = self.general(), detect()
        refuse_pytorch_launchers(launch)
        workers = given.get("workers")
        if workers and launch.name and workers != launch.size:
            raise UsageError(f"--workers is {workers}, and {launch.name} started {launch.size}. Use one of the two.")
        if not workers or workers == 1 or launch.name:
            return 0
        if given.get("tpu") or self.model_class:
            raise UsageError("--workers starts processes on CPUs or GPUs, and needs the model as a name or a file.")
        return 0 if given.get("dry_run") else workers
