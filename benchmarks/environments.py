"""Virtual environments for the baselines, created under .peers/ on first use."""

import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parent.parent

_PACKAGES_BY_ENVIRONMENT = {
    "services": ["fastapi", "uvicorn[standard]", "onnxruntime", "skl2onnx", "mosec", "orjson"],
    "wide_services": ["fastapi", "uvicorn[standard]", "faiss-cpu", "fasttext-wheel"],
    "mlserver": ["mlserver", "mlserver-sklearn", "httptools"],
    "bulk": ["polars", "onnxruntime", "skl2onnx"],
    # The searches are compared in one process, so this environment also needs Numba for knnserve.
    "search": ["faiss-cpu", "scipy", f"numba=={version('numba')}"],
    # Evidently 0.7 cannot be imported with pandas 3, and NannyML 0.13 omits a requirement.
    "evidently": ["evidently", "pandas<3"],
    "nannyml": ["nannyml", "statsmodels", "pandas<3"],
    "evidence": ["cleanlab", "faiss-cpu", "shap"],
    "text": ["fasttext-wheel", "skrub"],
}
#: Environments that import all of knnserve, and so inherit the current environment's packages.
_INHERITING_ENVIRONMENTS = {"evidence", "text"}


def ensure_peer_python(environment_name: str) -> str:
    """Return the path of an environment's interpreter, creating it if missing or outdated."""
    directory = REPOSITORY_ROOT / ".peers" / environment_name
    python = directory / "bin" / "python"
    manifest_path = directory / "installed.txt"
    # Every baseline loads the same Pipeline, which needs the scikit-learn version that saved it.
    packages = [
        *_PACKAGES_BY_ENVIRONMENT[environment_name],
        "pandas",
        f"scikit-learn=={version('scikit-learn')}",
    ]
    if not manifest_path.exists() or manifest_path.read_text().split() != packages:
        print(f"Installing the baselines in {directory}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", directory], check=True)
        if environment_name in _INHERITING_ENVIRONMENTS:
            pth_path = Path(
                sysconfig.get_path("purelib", "venv", {"base": directory}), "knnserve.pth"
            )
            pth_path.write_text(
                f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
            )
        subprocess.run([python, "-m", "pip", "install", "-qq", *packages], check=True)
        manifest_path.write_text("\n".join(packages))
    return str(python)
