"""Settings of a whole job, as `init(job_config=...)` takes them."""

from typing import Any

_LIFETIMES = ("detached", "non_detached")


class JobConfig:
    """An argument of `init` with the same purpose takes precedence over a setting here."""

    def __init__(
        self,
        *,
        code_search_path: list[str] | None = None,
        runtime_env: dict[str, Any] | None = None,
        metadata: dict[str, str] | None = None,
        ray_namespace: str | None = None,
        default_actor_lifetime: str = "non_detached",
    ) -> None:
        self.code_search_path = list(code_search_path or ())
        self.runtime_env = runtime_env
        self.metadata = dict(metadata or {})
        self.ray_namespace = ray_namespace
        self.set_default_actor_lifetime(default_actor_lifetime)

    @classmethod
    def from_json(cls, job_config_json: dict[str, Any]) -> "JobConfig":
        """Takes the constructor's arguments from a dict. A null stands for the default."""
        return cls(**{name: value for name, value in job_config_json.items() if value is not None})

    def set_metadata(self, key: str, value: str) -> None:
        self.metadata[key] = value

    def set_runtime_env(self, runtime_env: dict[str, Any] | None) -> None:
        self.runtime_env = runtime_env

    def set_ray_namespace(self, ray_namespace: str) -> None:
        self.ray_namespace = ray_namespace

    def set_default_actor_lifetime(self, default_actor_lifetime: str) -> None:
        if default_actor_lifetime not in _LIFETIMES:
            raise ValueError(
                f"Default actor lifetime must be one of {_LIFETIMES}, "
                f"not {default_actor_lifetime!r}"
            )
        self.default_actor_lifetime = default_actor_lifetime
