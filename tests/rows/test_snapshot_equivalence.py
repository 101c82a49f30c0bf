"""Any sequence of row changes gives the results of a brute-force search over the current rows."""

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from knnserve.explain.background import get_background
from knnserve.filtering.filtered_search import find_filtered_neighbors
from knnserve.filtering.filters import parse_filter
from knnserve.model import Model
from knnserve.rows.changes import RowChange
from knnserve.rows.live_rows import LiveRows
from tests.rows.oracle import COLORS, Oracle, OracleRow, make_table, train_grid_model

#: The table's row count, grid size and task, and the vote. Together they cover K above the row
#: count, the linear scan, merged duplicates, and filters by brute force and within the tree.
CASES = {
    "small": (24, 4, "classification", {"k": 15, "positive_index": 1, "threshold": 0.31}),
    "duplicates": (1300, 4, "classification", {"k": 9, "weights": "distance"}),
    "distinct": (1300, 40, "classification", {"k": 40, "weights": "softmax"}),
    "regression": (1300, 8, "regression", {"k": 5, "weights": "uniform"}),
}
FILTERS = [
    ({"where": "a>=1"}, lambda row, query: row["a"] >= 1),
    ({"where": "shop!=x"}, lambda row, query: row["shop"] != "x"),
    ({"where": ["b>0", "shop!=new"]}, lambda row, query: row["b"] > 0 and row["shop"] != "new"),
    ({"same": "shop"}, lambda row, query: row["shop"] == query["shop"]),
    ({"same": "color"}, lambda row, query: row["color"] == query["color"]),
]
ROW_IDS = st.sampled_from([f"{prefix}{index}" for prefix in ("row", "new") for index in range(10)])
SAMPLES = st.fixed_dictionaries(
    {
        "a": st.integers(0, 3),
        "b": st.integers(0, 3),
        "color": st.sampled_from([*COLORS, "amber", "violet"]),
        "shop": st.sampled_from(["x", "y", "new", "newer"]),
    }
)


class RowChangeMachine(RuleBasedStateMachine):
    """Applies the same changes to `LiveRows` and to a dictionary of rows."""

    def __init__(self, model, table):
        super().__init__()
        self.live, self.table = LiveRows(model), table
        samples = table.to_dict("records")
        self.rows = {
            samples[row_number]["key"]: OracleRow(samples[row_number], row_number, serial)
            for serial, row_number in enumerate(model.state.row_numbers.tolist())
        }
        self.oracle = self.create_oracle()
        self.latest_changes = {}
        self.queries = [{"a": 1, "b": 1, "color": "red", "shop": "x"}]
        self.earlier_results = []

    def apply_writes(self, writes):
        """Apply pairs of an ID and a sample or None, unless they delete every row."""
        changes, rows = [], dict(self.rows)
        for revision, (row_id, sample) in enumerate(writes, self.live.revision + 1):
            changes.append(RowChange(revision, row_id, sample))
            rows.pop(row_id, None)
            if sample:
                serial = len(self.table) + revision - 1
                row_number = int(row_id[3:]) if row_id.startswith("row") else serial
                rows[row_id] = OracleRow(sample, row_number, serial)
        if any(row.sample["label"] not in ("maybe", "zero") for row in rows.values()):
            self.live.apply_changes(changes)
            self.rows = rows
            self.oracle = self.create_oracle()
            self.latest_changes |= {change.row_id: change for change in changes}

    @rule(
        writes=st.lists(
            st.tuples(ROW_IDS, st.none() | SAMPLES, st.integers(0, 5)), min_size=1, max_size=8
        )
    )
    def write_batch(self, writes):
        labels = ["no", "yes", "no", "yes", "maybe", "zero"] if self.classes else range(6)
        self.queries = [sample for _, sample, _ in writes if sample][:2] or self.queries
        self.apply_writes(
            (row_id, sample and sample | {"key": row_id, "label": labels[label_index]})
            for row_id, sample, label_index in writes
        )

    @rule(column=st.sampled_from(["label", "shop", "color"]), index=st.integers(0, 10_000))
    def delete_rows_with_value(self, column, index):
        value = list(self.rows.values())[index % len(self.rows)].sample[column]
        self.apply_writes(
            [(row_id, None) for row_id, row in self.rows.items() if row.sample[column] == value]
        )

    @rule(count=st.integers(1, 12))
    def delete_nearest_rows(self, count):
        indices, _ = self.oracle.find_neighbors(self.queries[0], count)
        self.apply_writes([(self.oracle.rows[index].sample["key"], None) for index in indices])

    @rule()
    def compact(self):
        before = self.compute_results(self.live.model)
        np.testing.assert_equal(self.compute_results(self.live.compact()), before)

    @rule()
    def replay_latest_changes(self):
        replica = LiveRows(self.live.trained_model)
        replica.apply_changes(sorted(self.latest_changes.values(), key=lambda c: c.revision))
        np.testing.assert_equal(
            self.compute_results(replica.model), self.compute_results(self.live.model)
        )

    @rule()
    def check_explanation(self):
        model, oracle, query = self.live.model, self.oracle, self.get_queries()[0]
        (explanation,) = model.explain([query])
        output_index = oracle.classes.index(explanation["prediction"]) if self.classes else 0
        background = get_background(model)
        baselines = model.schema.decode_rows(background.values)
        expected = background.cluster_weights @ [
            oracle.compute_shapley_values(query, baseline, output_index) for baseline in baselines
        ]
        assert list(explanation["contributions"].values()) == pytest.approx(expected, abs=1e-9)
        if self.classes:
            indices, _ = oracle.find_neighbors(
                query, 1, lambda row: row["label"] != explanation["prediction"]
            )
            contrast_rows = [explanation["contrast"]["row"]] if explanation["contrast"] else []
            assert contrast_rows == [oracle.rows[index].row_number for index in indices]

    @rule()
    def check_filtered_votes(self):
        """A vote does not depend on the order of ties, so an ordinary model of the rows has it."""
        model = self.live.model
        state, row_ids = self.live.export_rows()
        assert row_ids == list(self.rows)
        np.testing.assert_allclose(
            self.compute_filtered_votes(model),
            self.compute_filtered_votes(Model(state, model.card)),
            rtol=1e-12,
        )

    @invariant()
    def check_vote(self):
        model, oracle, queries = self.live.model, self.oracle, self.get_queries()
        assert (model.classes, model.row_count) == (oracle.classes, len(self.rows))
        actual = model.predict_proba(queries) if self.classes else model.predict(queries)[:, None]
        np.testing.assert_allclose(actual, list(map(oracle.compute_vote, queries)), atol=1e-12)
        if self.classes:
            assert model.predict(queries).tolist() == list(map(oracle.select_class, actual))

    @invariant()
    def check_neighbors(self):
        model, oracle, query = self.live.model, self.oracle, self.get_queries()[0]
        count = min(12, len(self.rows))
        for options, is_match in [({}, lambda row, query: True), *FILTERS]:
            indices, expected_distances = oracle.find_neighbors(
                query, count, lambda row, is_match=is_match: is_match(row, query)
            )
            (distances,), (row_numbers,) = model.kneighbors([query], count, **options)
            expected_rows = [oracle.rows[index].row_number for index in indices]
            assert row_numbers.tolist() == expected_rows + [-1] * (count - len(indices)), options
            assert distances[: len(indices)].tolist() == expected_distances.tolist()

    @invariant()
    def check_prediction_set(self):
        if not self.classes:
            return
        model, oracle, query = self.live.model, self.oracle, self.get_queries()[0]
        neighbor_count, sharpness = self.live.trained_model.state.calibration["parameters"]
        margins = oracle.compute_support(query, int(neighbor_count), sharpness)
        margins -= model.calibration._get_thresholds(0.8)
        batch = model.predict_batch(model.sample_validator.decode_mappings([query]), coverage=0.8)
        margins[batch.predictions[0]] = 1
        assert (batch.sets[0] == (margins >= 0))[np.abs(margins) > 1e-12].all()

    @invariant()
    def check_earlier_snapshot(self):
        for model, queries, expected in self.earlier_results[-2:]:
            np.testing.assert_equal(model.kneighbors(queries, 1, where="a>=0"), expected)
        model, queries = self.live.model, self.get_queries()
        self.earlier_results.append((model, queries, model.kneighbors(queries, 1, where="a>=0")))

    @property
    def classes(self):
        return self.live.trained_model.classes

    def create_oracle(self):
        vote_config = self.live.trained_model.state.definition.vote_config
        return Oracle(list(self.rows.values()), vote_config, not self.classes)

    def get_queries(self):
        """Return the queries, with a trained color in place of one that no row has."""
        colors = {*COLORS, *(row.sample["color"] for row in self.rows.values())}
        assert set(self.live.model.schema.features[2].categories) == colors
        return [
            query if query["color"] in colors else query | {"color": "red"}
            for query in self.queries
        ]

    def compute_filtered_votes(self, model):
        values = model.sample_validator.decode_mappings(self.get_queries())
        filters = [("color", ()), ((), "shop!=x"), ((), "a>=1"), ((), "shop=new")]
        return [
            find_filtered_neighbors(
                model, values, parse_filter(model.filter_columns, same, where), neighbor_count=1
            ).predictions
            for same, where in filters
        ]

    def compute_results(self, model):
        queries = self.get_queries()
        batch = model.predict_batch(model.sample_validator.decode_mappings(queries), coverage=0.8)
        return (
            model.labels,
            batch.summary,
            batch.conformal_regions,
            model.kneighbors(queries, min(12, model.row_count)),
            self.compute_filtered_votes(model),
            model.explain(queries[:1]),
        )


@pytest.mark.parametrize("case", CASES)
def test_snapshots_equal_brute_force_search(case):
    row_count, grid_size, task, vote_config = CASES[case]
    table = make_table(row_count, grid_size, task)
    model = train_grid_model(table, **vote_config)
    run_state_machine_as_test(
        lambda: RowChangeMachine(model, table),
        settings=settings(
            max_examples=8,
            stateful_step_count=15,
            deadline=None,
            derandomize=True,
            database=None,
            phases=[Phase.generate],
        ),
    )
