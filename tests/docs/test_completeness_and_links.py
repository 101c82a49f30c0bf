import re

import pytest
import typer

from knnserve_app.cli.main import build_cli
from knnserve_app.server.settings import ENV_PREFIX, Settings
from tests.support import REPOSITORY_ROOT

COMMANDS = typer.main.get_command(build_cli()).commands
DOCS = "\n".join(path.read_text() for path in (REPOSITORY_ROOT / "docs").glob("*.md"))
DEPLOYMENT = (REPOSITORY_ROOT / "docs" / "deployment.md").read_text()
PAGES = [
    REPOSITORY_ROOT / "README.md",
    REPOSITORY_ROOT / "CHANGELOG.md",
    REPOSITORY_ROOT / "CONTRIBUTING.md",
    *sorted((REPOSITORY_ROOT / "docs").glob("*.md")),
]


def find_undocumented_names(names, text):
    return [name for name in names if not re.search(rf"(?<![\w-]){name}(?![\w-])", text)]


def list_options(command):
    flags = [flag for param in command.params for flag in (*param.opts, *param.secondary_opts)]
    return [flag for flag in flags if flag.startswith("--")]


@pytest.mark.parametrize("name", COMMANDS)
def test_command_and_its_options_are_documented(name):
    options = list_options(COMMANDS[name])
    assert options
    assert find_undocumented_names([f"knnserve {name}", *options], DOCS) == []


def test_every_documented_option_exists():
    options = {option for command in COMMANDS.values() for option in list_options(command)}
    # These options are those of Docker and uvicorn.
    external_options = {"--build-arg", "--entrypoint", "--factory", "--profile", "--user"}
    benchmark_pages = {"performance.md", "quality.md"}
    text = "\n".join(page.read_text() for page in PAGES if page.name not in benchmark_pages)
    documented_options = set(re.findall(r"`(?:(?:knnserve )?\w+ )?(--[a-z-]+)", text))
    assert len(documented_options) > 50
    assert documented_options - options - external_options == {"--help"}


@pytest.mark.parametrize("name", Settings.model_fields)
def test_setting_is_documented_with_its_default(name):
    row = re.search(rf"^\|.*`{ENV_PREFIX}{name.upper()}`.*", DEPLOYMENT, re.MULTILINE)
    assert row, f"docs/deployment.md has no row for {name}"
    if default := Settings.model_fields[name].default:
        assert f"| `{default}`" in row[0]


def test_every_metric_is_documented(wine_server):
    names = re.findall(r"^# TYPE (\w+)", wine_server.client.get("/metrics").text, re.MULTILINE)
    assert names
    assert find_undocumented_names(names, DEPLOYMENT) == []


def read_prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def list_anchors(page):
    """Return the anchors that GitHub generates from the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in list_anchors(target))


def test_relative_links_and_their_anchors_resolve():
    links = [
        (link, page) for page in PAGES for link in re.findall(r"\]\(([^):]+)\)", read_prose(page))
    ]
    assert len(links) > 100
    assert [f"{page.name}: {link}" for link, page in links if not is_valid_link(link, page)] == []


def test_every_documented_benchmark_exists():
    names = re.findall(r"(?:Benchmark: `|-m benchmarks[. ])(\w+)(?=[` ])", DOCS)
    modules = {path.stem for path in (REPOSITORY_ROOT / "benchmarks").glob("*.py")}
    assert len(names) > 20
    assert set(names) - {"python"} - modules == set()
