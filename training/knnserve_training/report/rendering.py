"""Jinja rendering. Templates receive a model card or a drift report, and never a reference row."""

from base64 import b64encode
from hashlib import sha256

from jinja2 import Environment, PackageLoader, StrictUndefined

from knnserve.utils.text_normalization import format_count
from knnserve_training.evaluation import formatting
from knnserve_training.report import card_summary, charts, drift_charts, drift_summary


def _format_metric(value: float, metric_name: str) -> str:
    return formatting.format_metric_values(metric_name, [value])[0]


def _capitalize_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def _format_category(value: object) -> str:
    """Format a category as a JSON request does, with booleans in lower case."""
    return str(value).lower() if isinstance(value, bool) else str(value)


_environment = Environment(
    loader=PackageLoader("knnserve_training.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.globals |= {
    "charts": charts,
    "formatting": formatting,
    "card_summary": card_summary,
    "drift_charts": drift_charts,
    "drift_summary": drift_summary,
}
_environment.filters |= {
    "capitalize_first": _capitalize_first,
    "format_category": _format_category,
    "format_count": format_count,
    "format_number": formatting.format_number,
    "format_percent": formatting.format_percent,
    "format_metric": _format_metric,
}


def render_template(template_name: str, **variables: object) -> str:
    return _environment.get_template(template_name).render(**variables)


def render_document(template_name: str, style: str, **variables: object) -> str:
    """Render a standalone report, with a Content-Security-Policy hash for the inline `style`."""
    digest = b64encode(sha256(style.encode()).digest()).decode()
    return render_template(template_name, style=style, style_digest=digest, **variables)
