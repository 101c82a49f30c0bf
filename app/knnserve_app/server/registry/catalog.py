"""The set of models being served, and their lookup by name and access level."""

from collections.abc import Iterable

from knnserve.errors import format_value
from knnserve_app.server.auth.policy import AccessLevel
from knnserve_app.server.errors import RequestError
from knnserve_app.server.loaded_model import LoadedModel

_MAX_LISTED_NAMES = 20


class ModelCatalog:
    """An immutable set of loaded models. A reload replaces the whole catalog."""

    def __init__(self, models: Iterable[LoadedModel]) -> None:
        self.models = {
            loaded_model.name: loaded_model
            for loaded_model in sorted(models, key=lambda model: model.name)
        }
        self._public_models = {
            name: loaded_model
            for name, loaded_model in self.models.items()
            if loaded_model.is_public
        }
        #: The only model, if there is exactly one. Requests need not name it.
        self.default_model = next(iter(self.models.values())) if len(self.models) == 1 else None

    def get_visible_models(self, access_level: AccessLevel) -> dict[str, LoadedModel]:
        if access_level.can_access_private:
            return self.models
        return self._public_models if access_level.can_access_public else {}

    def is_authorized(self, access_level: AccessLevel) -> bool:
        return access_level.can_access_private or bool(self.get_visible_models(access_level))

    def get_model_or_none(self, access_level: AccessLevel, name: str | None) -> LoadedModel | None:
        return self.get_visible_models(access_level).get(
            self.default_model.name if name is None and self.default_model else name or ""
        )

    def resolve_model(
        self, access_level: AccessLevel, name: str | None, version: str | None = None
    ) -> LoadedModel:
        """Return the requested model, or raise RequestError.

        An inaccessible private model raises the same error as an unknown name.
        """
        if not self.is_authorized(access_level):
            raise access_level.build_access_error()
        loaded_model = self.get_model_or_none(access_level, name)
        if loaded_model is None:
            raise build_model_not_found_error(name, [*self.get_visible_models(access_level)])
        if version not in (None, loaded_model.version):
            message = (
                f"expected the model version {format_value(loaded_model.version)}, "
                f"found {format_value(version)}"
            )
            raise RequestError(404, "not_found", message)
        return loaded_model


def build_model_not_found_error(name: str | None, names: list[str]) -> RequestError:
    """Return the 404 error for `name`, listing the `names` that the client may access."""
    listed_names = ", ".join(map(format_value, names[:_MAX_LISTED_NAMES]))
    if len(names) > _MAX_LISTED_NAMES:
        listed_names += f" and {len(names) - _MAX_LISTED_NAMES} more, which /models lists"
    if not names:
        message = "no model is being served. Add a model file to the model directory."
    elif name is None:
        message = f"expected /models/NAME before this path, where NAME is one of {listed_names}."
    else:
        expected = (
            f"a model name among {listed_names}"
            if len(names) > 1
            else f"the model name {listed_names}"
        )
        message = f"expected {expected}, found {format_value(name)}"
    return RequestError(404, "not_found", message)
