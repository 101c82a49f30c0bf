import numpy as np
import pandas as pd

FIXED_SEARCH = {"search": "quick", "space": "standard", "k": 31, "weights": "distance"}


def make_loan_table(row_count, seed=0):
    """Return two overlapping classes, of which "default" has about a third of the rows."""
    rng = np.random.default_rng(seed)
    is_default = rng.random(row_count) < 0.35
    return pd.DataFrame(
        {
            "debt": rng.normal(10 + 2 * is_default),
            "income": rng.normal(10 - is_default),
            "outcome": np.where(is_default, "default", "repaid"),
        }
    )
