"""Reporting of imputed and unknown values, for responses that contain only predictions."""

import numpy as np

from knnserve_app.server.inference import ScoringJob

#: The meaning of each key that `list_substituted_features` may return.
SUBSTITUTION_DESCRIPTIONS = {
    "imputed": "Features that were null in any sample. Absent if there are none.",
    "unknown": "Features with an unknown category in any sample. Absent if there are none.",
}


def list_substituted_features(job: ScoringJob) -> dict[str, list[str]]:
    """Return the affected feature names by `SUBSTITUTION_DESCRIPTIONS` key, if there are any."""
    if not job.loaded_model.can_substitute_values:
        return {}
    schema, values = job.loaded_model.model.schema, job.values
    masks = {"imputed": schema.reduce_to_features(np.isnan(values))}
    if not schema.is_numeric:
        masks["unknown"] = schema.find_unknown(values)
    return {
        key: [schema.names[index] for index in np.flatnonzero(mask.any(axis=0))]
        for key, mask in masks.items()
        if mask.any()
    }
