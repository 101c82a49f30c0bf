"""The `knnserve drift` command, on tables and on the prediction log of a real server."""

import gzip
import json
import stat

import pytest

import knnserve
from tests.support import make_sales_table, run_cli, start_server, wait_until

ROWS = make_sales_table(300, seed=1).drop(columns="price")
DRIFTED_ROWS = ROWS.assign(district="north", area=ROWS["area"] * 1.6)


def list_drifted_names(report):
    return sorted(feature["name"] for feature in report["features"] if feature["drifted"])


def test_summary_leads_with_estimates_and_fails_on_drift(sales_file, tmp_path, default_umask):
    DRIFTED_ROWS.to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "rows.csv").chmod(0o600)
    options = "--fail-on-drift", "--report", "report.html"
    result = run_cli("drift", sales_file, "rows.csv", *options, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (
        4,
        "gate failed: Drift detected in 2 of 4 features.\n",
    )
    parts = "Estimated scores", "RMSE", "Drift detected in 2 of 4", "area", "district", "target"
    offsets = [result.stdout.index(part) for part in parts]
    assert offsets == sorted(offsets)
    assert len(result.stdout.splitlines()) < 25
    assert stat.S_IMODE((tmp_path / "report.html").stat().st_mode) == 0o600


@pytest.mark.parametrize(("frame", "options"), [(ROWS, ["--fail-on-drift"]), (DRIFTED_ROWS, [])])
def test_json_from_standard_input_equals_python_result(sales_file, frame, options):
    result = run_cli("drift", sales_file, "-", "--json", *options, input=frame.to_csv(index=False))
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == knnserve.detect_drift(knnserve.load(sales_file), frame)


def test_report_may_not_replace_an_input(sales_file, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text(text := ROWS.to_csv(index=False), "utf-8")
    result = run_cli("drift", sales_file, path, "--report", path)
    assert (result.returncode, path.read_text("utf-8")) == (1, text)
    assert "same file as the input table" in result.stderr


@pytest.mark.parametrize("frame", [ROWS, ROWS.assign(price=None)])
def test_evaluate_points_to_drift_for_unlabelled_rows(sales_file, frame):
    with pytest.raises(knnserve.TableError, match="Without labels, `knnserve drift`"):
        knnserve.evaluate(knnserve.load(sales_file), frame)


@pytest.fixture(scope="module")
def log_paths(sales_file, tmp_path_factory):
    """The files of a log of `DRIFTED_ROWS` from two workers, after three rotations."""
    directory = tmp_path_factory.mktemp("logs")
    path, samples = directory / "log.jsonl", json.loads(DRIFTED_ROWS.to_json(orient="records"))
    options = "--prediction-log", path, "--workers", 2, "--tolerate", "all"
    with start_server(sales_file, *options) as server:
        for index, route in enumerate(["/predict", "/predict?coverage=0.8", "/neighbors"]):
            for start in range(100 * index, 100 * index + 100, 20):
                response = server.client.post(
                    route, json=samples[start : start + 20], headers={"connection": "close"}
                )
                response.raise_for_status()
            wait_until(lambda: path.exists() and path.read_bytes().count(b"\n") == 100)
            path.rename(directory / f"log.jsonl.{3 - index}")
    oldest = directory / "log.jsonl.3"
    oldest.with_suffix(".3.gz").write_bytes(gzip.compress(oldest.read_bytes()))
    oldest.unlink()
    (directory / "log.jsonl.4.gz").write_bytes(gzip.compress(b""))
    path.touch()
    return sorted(directory.iterdir())


def test_rotated_log_equals_the_table_of_its_samples(sales_file, log_paths):
    model = knnserve.load(sales_file)
    report, expected = (knnserve.detect_drift(model, data) for data in (log_paths, DRIFTED_ROWS))
    assert list_drifted_names(report) == ["area", "district"]
    assert report["features"] == expected["features"]
    assert report["estimated_scores"] == expected["estimated_scores"]
    assert report["notes"][-1].endswith("samples that the server rejected.")


@pytest.fixture
def compare_log(sales_file, log_paths, tmp_path):
    """Return a function that compares one file for each of its changes to 100 logged records."""
    records = [json.loads(line) for line in log_paths[1].read_text("utf-8").splitlines()]

    def write_and_compare(*changes, tail="", **options):
        paths = [tmp_path / f"{index}.jsonl" for index in range(len(changes))]
        for path, change in zip(paths, changes, strict=True):
            path.write_text("".join(json.dumps(r | change) + "\n" for r in records) + tail)
        return knnserve.detect_drift(knnserve.load(sales_file), paths, **options)

    return write_and_compare


def test_partial_last_line_is_skipped(compare_log):
    report = compare_log({}, tail='{"time":"2027-01-04T09:30:00Z","request_id":"ab')
    assert report["rows"] == 100
    assert "not valid JSON were skipped: 1." in report["notes"][-1]


def test_records_of_other_versions_are_included(compare_log):
    report = compare_log({"model_version": "0123456789ab"}, {})
    assert report["rows"] == 200
    assert "other model versions were predicted again by this one: 100." in report["notes"][-1]


@pytest.mark.parametrize("other", [{"model": "b"}, {"model": "b", "sample": {"mass": 1}}])
def test_records_of_other_models_are_skipped(compare_log, other):
    report = compare_log(other, {}, {"model": "c"})
    assert report["rows"] == 100
    assert report["notes"][-1] == "Records of other models were skipped: 200."


def test_log_of_one_other_model_is_used_but_not_of_two(compare_log):
    assert compare_log({"model": "b"}, {"model": "b"})["rows"] == 200
    with pytest.raises(knnserve.TableError, match='model "model", found "b", "c"'):
        compare_log({"model": "b"}, {"model": "c"})


def test_timeline_uses_the_times_of_the_requests(compare_log, tmp_path):
    days = ["2027-01-04", "2027-01-05"]
    compare_log(*({"time": f"{day}T09:30:00.123456Z"} for day in days), report=tmp_path / "r.html")
    html = (tmp_path / "r.html").read_text("utf-8")
    assert all(text in html for text in ["Time of the request", *days])


def test_records_of_excluded_requests_are_skipped(sales_file, tmp_path):
    path, samples = tmp_path / "log.jsonl", json.loads(ROWS.to_json(orient="records"))
    probes, headers = samples[:1] * 200, {"X-Exclude-From-Drift": "true"}
    with start_server(sales_file, "--prediction-log", path, "--tolerate", "all") as server:
        server.client.post("/predict", json=samples).raise_for_status()
        server.client.post("/predict", json=probes, headers=headers).raise_for_status()
        server.client.post("/predict", json=probes[0], headers=headers).raise_for_status()
        wait_until(lambda: path.exists() and path.read_bytes().count(b"\n") == 501)
    model = knnserve.load(sales_file)
    report = knnserve.detect_drift(model, path)
    assert (report["rows"], report["drifted"]) == (300, False)
    assert "excluded from drift were skipped: 201." in report["notes"][-1]
    path.write_text(path.read_text("utf-8").splitlines()[-1], "utf-8")
    with pytest.raises(knnserve.TableError, match=r"found none.*were skipped: 1\."):
        knnserve.detect_drift(model, path)
