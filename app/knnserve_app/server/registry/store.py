"""Loading of the configured models, and maintenance of their catalog."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from knnserve.errors import KnnserveError, ModelFileError
from knnserve.model import Model
from knnserve.persistence import MODEL_FILE_SUFFIX
from knnserve.persistence.model_file import load
from knnserve_app.server.auth.policy import AccessPolicy
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.monitoring.logs import log_message
from knnserve_app.server.monitoring.metrics import MetricsRegistry
from knnserve_app.server.registry.catalog import ModelCatalog
from knnserve_app.server.registry.model_files import (
    ModelFiles,
    ModelSnapshots,
    read_file_signature,
)
from knnserve_app.server.settings import Settings


class ModelStore:
    """Loads the models at start-up, and replaces the catalog when one is reloaded."""

    def __init__(
        self,
        settings: Settings,
        access_policy: AccessPolicy,
        metrics: MetricsRegistry,
        snapshots: ModelSnapshots | None,
    ) -> None:
        self._settings, self._access_policy, self._metrics = settings, access_policy, metrics
        self._snapshots = snapshots
        self.model_files = ModelFiles(settings.model)
        #: The models by their files' stems.
        self.models_by_stem: dict[str, LoadedModel] = {}
        #: The signature of each file when it was loaded at start-up.
        self.initial_file_signatures: dict[str, object] = {}
        #: Called whenever the catalog is replaced.
        self.catalog_listeners: list[Callable[[], None]] = []
        if settings.model:
            self._load_files()
        else:
            self._load_wine_model()
        self.catalog = ModelCatalog(self.models_by_stem.values())

    def load_model(self, stem: str, path: Path) -> LoadedModel:
        """Load and warm up a model file. This method may run on any thread."""
        signature = read_file_signature(path)
        loaded_model = self._prepare_model(stem, load(path))
        if self._snapshots:
            self._snapshots.copy_model_file(stem, path, signature)
        return loaded_model

    def set_model(self, stem: str, loaded_model: LoadedModel | None) -> None:
        """Add, replace or, given None, remove a model. It must be called from the event loop."""
        previous = self.models_by_stem.get(stem)
        if (monitor := previous and previous.drift_monitor) and not (
            loaded_model and loaded_model.drift_monitor is monitor
        ):
            # Without this, a rollback to the replaced model would resume from its old counts.
            monitor.delete_shared_counts()
        if loaded_model:
            self.models_by_stem[stem] = loaded_model
        else:
            del self.models_by_stem[stem]
            if self._snapshots:
                self._snapshots.delete_snapshot(stem)
        self.catalog = ModelCatalog(self.models_by_stem.values())
        for listener in self.catalog_listeners:
            listener()

    def _prepare_model(self, stem: str, model: Model) -> LoadedModel:
        model = model.tolerating(self._settings.tolerate or None)
        if self._settings.row_store:  # Rows written to the built-in model may be private.
            model.card = {**model.card, "public": False}
        loaded_model = LoadedModel(
            model,
            self._settings,
            self._metrics,
            stem if self.model_files.is_named_by_stem else None,
        )
        self._access_policy.check_model_exposure(is_public=loaded_model.is_public)
        return loaded_model

    def _load_snapshots(self) -> None:
        for stem, snapshot_path in (
            self._snapshots.list_paths_by_stem().items() if self._snapshots else ()
        ):
            with suppress(ModelFileError):
                self.models_by_stem[stem] = self._prepare_model(stem, load(snapshot_path))

    def _load_files(self) -> None:
        self._load_snapshots()
        directory, errors = self.model_files.directory, []
        try:
            paths = self.model_files.list_paths_by_stem()
        except OSError as error:
            if self.models_by_stem:
                return
            raise KnnserveError(
                f"{directory}: cannot read the directory ({error.strerror})."
            ) from None
        initial_stems = self._snapshots.initial_stems if self._snapshots else None
        for stem, path in paths.items():
            if stem not in self.models_by_stem and (initial_stems is None or stem in initial_stems):
                signature = read_file_signature(path)
                try:
                    self.models_by_stem[stem] = self.load_model(stem, path)
                    self.initial_file_signatures[stem] = signature
                except ModelFileError as error:
                    errors.append(error)
        if errors and not (directory and self.models_by_stem):
            raise errors[0]
        if not self.models_by_stem and not self._settings.watch:
            raise KnnserveError(
                f"{directory}: expected model files named *{MODEL_FILE_SUFFIX}, found none."
            )
        if not self._settings.watch:  # The watcher retries these files and logs its own errors.
            for load_error in errors:
                log_message(f"error: not served: {load_error}")

    def _load_wine_model(self) -> None:
        self._load_snapshots()
        if not self.models_by_stem:
            from knnserve_training.api import train

            log_message("No model path was specified, so the built-in wine model is served.")
            trained = train()
            self.models_by_stem["wine"] = self._prepare_model("wine", trained.model)
            if self._snapshots:
                self._snapshots.write_snapshot("wine", trained.save)
