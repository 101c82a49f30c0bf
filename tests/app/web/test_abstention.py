"""Abstention on the model page, and the risk-coverage curve."""

from playwright.sync_api import expect

import knnserve
from tests.abstention.support import FIXED_SEARCH, make_loan_table
from tests.app.web.browser_actions import get_texts, submit_prediction_form
from tests.support import start_server


def test_page_shows_the_decision_and_the_curve(open_page, tmp_path):
    trained = knnserve.train(make_loan_table(1500), "outcome", max_error=0.07, **FIXED_SEARCH)
    trained.save(tmp_path / "model.joblib")
    with start_server(tmp_path / "model.joblib") as server:
        page = open_page(f"{server.url}/")
        for debt, income, text in [
            (9, 10.5, "can be automated"),
            (11, 9.7, "requires a probability of at least"),
            (6, 14, "every outlier"),
        ]:
            submit_prediction_form(page, {"debt": debt, "income": income})
            expect(page.locator("#abstention")).to_contain_text(text)
        curve = trained.card["test"]["risk_coverage"]
        automating_count = sum(point["automated"] > 0 for point in curve)
        assert page.locator("#risk-coverage-curve circle").count() == automating_count > 3
        row_headers = get_texts(page, "#risk-coverage tbody th")
        assert len(row_headers) == len(curve)
        assert [text for text in row_headers if "default" in text] == ["7% (default)"]
