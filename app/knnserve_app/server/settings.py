"""The server's settings. Each is a command-line option and a `KNNSERVE_*` variable."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    DirectoryPath,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from knnserve.errors import KnnserveError, format_suggestion
from knnserve.schema.validation_policy import parse_validation_policy
from knnserve.utils.permissions import OUTPUT_MODE_VARIABLE
from knnserve_app.server.platforms import environment
from knnserve_app.server.platforms.artifacts import fetch_model_file

ENV_PREFIX = "KNNSERVE_"
# Kubernetes sets these variables for a Service whose name is, or starts with, knnserve.
_SERVICE_LINK_PATTERN = re.compile(r"KNNSERVE_(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT(_\d+_\w+)?)")
_MIB = 2**20
_MAX_DRIFT_WINDOW_SECONDS = 366 * 86_400


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, frozen=True, allow_inf_nan=False)

    model: Annotated[list[Path], NoDecode] = Field(
        [], description="Model files, or a directory of them. The default is the wine model."
    )
    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(
        environment.DEFAULT_PORT, ge=0, le=65535, description="The HTTP port. Overrides PORT."
    )
    grpc_port: int | None = Field(None, ge=0, le=65535, description="Also serve gRPC on this port.")
    workers: int = Field(1, ge=1, description="The number of worker processes.")
    watch: bool = Field(False, description="Reload model files when they change.")
    allow_anonymous: bool = Field(False, description="Disable authentication.")
    platform: environment.Platform = Field(
        "auto", description="The managed platform whose container contract to follow."
    )
    trust_platform: bool = Field(
        False, description="Require no key on the platform's prediction route."
    )
    expose_rows: bool = Field(
        False, description="Return each neighbour's features, ID and metadata columns."
    )
    tolerate: Annotated[list[str], NoDecode] = Field(
        [],
        description="Accept and flag unknown categories, missing values or out-of-range numbers: "
        "a list of categories,gaps,limits, or all, or none.",
    )
    cors_origin: Annotated[list[str], NoDecode] = Field(
        [], description="An allowed CORS origin. May be repeated."
    )
    root_path: str = Field("", description="The path prefix used by a reverse proxy.")
    access_log: bool = Field(False, description="Write a JSON line for each request.")
    prediction_log: Path | None = Field(
        None, description="Append each sample and its prediction to this file."
    )
    drift_window_seconds: int = Field(
        3600,
        ge=0,
        le=_MAX_DRIFT_WINDOW_SECONDS,
        description="The period of traffic that /drift describes. 0 disables drift monitoring.",
    )
    row_store: str | None = Field(
        None,
        repr=False,  # A URL may contain a password.
        description="Enable /rows, and store its writes in this SQLite file or postgresql:// URL.",
    )
    max_stored_rows: int = Field(
        100_000, ge=1, description="The maximum number of stored rows per model until retraining."
    )
    max_body_bytes: int = Field(16 * _MIB, ge=1, description="The maximum request body size.")
    max_samples: int = Field(
        50_000, ge=1, description="The maximum number of samples in a request."
    )
    max_neighbors: int = Field(
        1_000_000, ge=1, description="The maximum number of neighbours in a response."
    )
    max_queue: int = Field(64, ge=1, description="The maximum number of large requests per worker.")
    max_queue_bytes: int = Field(
        128 * _MIB, ge=1, description="The maximum total size of buffered bodies per worker."
    )
    stall_seconds: float = Field(30, gt=0, description="The I/O timeout for an upload or download.")
    keep_alive_seconds: int = Field(75, ge=1, description="The idle connection timeout.")
    drain_seconds: int = Field(
        1, ge=0, description="The period in which requests are still accepted after SIGTERM."
    )

    # These have no command-line option: a key would be visible in the process list,
    # `knnserve serve` creates the metrics directory itself, and the image sets the default model.
    api_key: Annotated[list[SecretStr] | None, NoDecode] = None
    write_key: Annotated[list[SecretStr] | None, NoDecode] = None
    metrics_dir: DirectoryPath | None = None
    default_model: Path | None = None

    @field_validator("api_key", "write_key", "cors_origin", "tolerate", mode="before")
    @classmethod
    def _split_at_commas(cls, value: Any) -> Any:
        return [item.strip() for item in value.split(",")] if isinstance(value, str) else value

    @field_validator("api_key", "write_key")
    @classmethod
    def _reject_empty_keys(cls, keys: list[SecretStr] | None) -> list[SecretStr] | None:
        if keys is not None and not (keys and all(key.get_secret_value() for key in keys)):
            raise ValueError(
                "expected non-empty, comma-separated keys, found an empty key. Correct or unset "
                "the variable"
            )
        return keys

    @field_validator("tolerate")
    @classmethod
    def _check_validation_policy(cls, values: list[str]) -> list[str]:
        kinds = [kind for kind in values if kind]
        parse_validation_policy(kinds)
        return kinds

    @field_validator("cors_origin")
    @classmethod
    def _check_origins(cls, values: list[str]) -> list[str]:
        origins = [origin.rstrip("/").lower() for origin in values if origin]
        for origin in origins:
            if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s]+", origin):
                raise ValueError(
                    f'expected an origin such as https://example.com, found "{origin}"'
                )
        return origins

    @field_validator("model", mode="before")
    @classmethod
    def _parse_model_paths(cls, value: Any) -> Any:
        if value == "":
            raise ValueError("expected the path of a model file, found an empty string")
        return [value] if isinstance(value, str | Path) else value or []

    @model_validator(mode="before")
    @classmethod
    def _apply_platform_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Detect the platform, and use its port and limits unless `values` sets them."""
        values = values.copy()
        if values.get("platform", "auto") == "auto":
            values["platform"] = environment.detect_platform()
        if str(values.get("port")).startswith("tcp://"):  # This is a Kubernetes service link.
            del values["port"]
        defaults: dict[str, Any] = {"port": environment.get_default_port(values["platform"])}
        if values["platform"] == "sagemaker" and environment.is_batch_transform():
            default_body_bytes = cls.model_fields["max_body_bytes"].default
            defaults |= environment.build_batch_transform_limits(default_body_bytes)
        return defaults | values

    @field_validator("default_model", "grpc_port", "prediction_log", "row_store", mode="before")
    @classmethod
    def _convert_unset_to_none(cls, value: Any) -> Any:
        """Treat an empty string or a Kubernetes service link as unset.

        Kubernetes sets KNNSERVE_GRPC_PORT to a link for a Service named knnserve-grpc.
        """
        return None if value == "" or str(value).startswith("tcp://") else value

    @field_validator("root_path")
    @classmethod
    def _normalize_root_path(cls, path: str) -> str:
        """Return `path` with one leading slash and no trailing slash."""
        return f"/{path.strip('/')}".rstrip("/")

    @model_validator(mode="after")
    def _reject_conflicts(self) -> Self:
        if self.api_key and self.allow_anonymous:
            raise ValueError(
                "KNNSERVE_API_KEY and --allow-anonymous are mutually exclusive. Remove one of them"
            )
        if self.row_store and not self.write_key:
            raise ValueError(
                "--row-store requires KNNSERVE_WRITE_KEY. Set it to the key that may write rows"
            )
        if set(self.write_key or ()) & set(self.api_key or ()):
            raise ValueError(
                "KNNSERVE_WRITE_KEY and KNNSERVE_API_KEY have a key in common, which would let its "
                "readers write. Use different keys"
            )
        if self.trust_platform and self.platform == "none":
            raise ValueError(
                "--trust-platform requires SageMaker or Vertex AI, and neither was detected. "
                "Remove it, or set --platform"
            )
        if self.watch and not (self.model or self.default_model) and self.platform == "none":
            raise ValueError("--watch requires a model file. Pass its path as an argument")
        if self.grpc_port and self.grpc_port == self.port:
            raise ValueError(f"--grpc-port is the same as --port ({self.port}). Use another port")
        if self.max_queue_bytes < self.max_body_bytes:
            raise ValueError(
                f"--max-queue-bytes is less than --max-body-bytes: expected at least "
                f"{self.max_body_bytes:,}, found {self.max_queue_bytes:,}"
            )
        return self


def read_settings(**options: Any) -> Settings:
    """Return the settings from `options`, falling back to environment variables.

    If no model is set, a platform's model artifacts provide it. Warns about unknown `KNNSERVE_*`
    variables, and raises `KnnserveError` for an invalid value or unusable artifacts.
    """
    settings = _parse_settings(options)
    if settings.model:
        return settings
    is_hosted = settings.platform != "none"
    path = fetch_model_file(settings.platform) if is_hosted else settings.default_model
    return settings.model_copy(update={"model": [path]}) if path else settings


def _parse_settings(options: dict[str, Any]) -> Settings:
    valid_names = [ENV_PREFIX + name.upper() for name in Settings.model_fields]
    valid_names.append(OUTPUT_MODE_VARIABLE)
    for name in os.environ:
        if (
            name.startswith(ENV_PREFIX)
            and name not in valid_names
            and not _SERVICE_LINK_PATTERN.fullmatch(name)
        ):
            from knnserve_app.console import stderr_console

            stderr_console.print(
                f"warning: {name} is not a setting{format_suggestion(name, valid_names) or '.'}"
            )
    try:
        return Settings(**options)
    except ValidationError as error:
        # The message omits the invalid value, because it may be an API key.
        first_error = error.errors()[0]
        message = first_error["msg"].removeprefix("Value error, ")
        if first_error["loc"]:
            name = str(first_error["loc"][0])
            source = f"--{name.replace('_', '-')}" if name in options else ENV_PREFIX + name.upper()
            if source == f"{ENV_PREFIX}PORT" and source not in os.environ:
                source = environment.find_port_variable() or source
            message = f"{source}: {message}"
        raise KnnserveError(f"{message}.") from None
