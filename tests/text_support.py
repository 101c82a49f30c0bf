"""A table of support tickets, whose team depends on one keyword in each text."""

import numpy as np
import pandas as pd

KEYWORDS = {
    "billing": ["invoice", "refund", "請求書"],
    "login": ["password", "locked", "पासवर्ड"],
    "shipping": ["parcel", "courier", "colis"],
}
_FILLER_TEXT = "please help with my the today again is a problem about urgent thanks hello"


def make_ticket_table(row_count=150, seed=0):
    """Return the columns ticket_id, message, age and team."""
    rng = np.random.default_rng(seed)
    teams = rng.choice([*KEYWORDS], row_count)
    messages = [
        " ".join(
            rng.permutation([*rng.choice(_FILLER_TEXT.split(), 5), rng.choice(KEYWORDS[team])])
        )
        for team in teams
    ]
    return pd.DataFrame(
        {
            "ticket_id": [f"t{seed}-{row}" for row in range(row_count)],
            "message": messages,
            "age": rng.normal(40 + 5 * (teams == "login"), 10).round(1),
            "team": teams,
        }
    )
