"""`make test-lowest`: the tests that meet our dependencies, with each at its lower bound.

    python -m tests.lowest FOLDER [pytest's arguments]

FOLDER becomes a virtual environment that holds the old versions, and takes all else, torch included, from this one.
"""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PINS = ROOT / "constraints-lowest.txt"
NOT_LOWERED = {"numba", "torch"}
TESTS = ["server", "chat", "structured_output", "checkpoints", "embedding", "gguf", "quantized"]
TESTS += [f"engine/test_{name}.py" for name in ("cli", "cli_streams", "llm", "loading", "serving", "text", "thinking")]
_NEWER_FAMILIES = ["gemma4", "mistral4", "muse", "nemotron", "phi3", "qwen3_5", "qwen3_vl_moe"]
LEFT_OUT = [  # by the start of their names
    # Its tolerance suits the random weights that the usual transformers draws, and the old one draws others.
    "quantized/test_quantize.py::test_every_family[qwen3_next]",
    # The old transformers cannot make their models.
    *(f"checkpoints/test_any_input.py::test_config[{family}" for family in _NEWER_FAMILIES),
    "gguf/test_qwen_glm_mistral.py::test_an_mtp_head",
    "gguf/test_twins.py::test_a_converted_file",
    "quantized/test_stacks.py::test_other_blocks",
    "quantized/test_stacks.py::test_qwen3_vl",
]


def _versions(lines, operator):
    return {
        canonicalize_name(requirement.name): Version(clause.version)
        for requirement in map(Requirement, lines)
        for clause in requirement.specifier
        if clause.operator == operator
    }


def disagreements():
    """A line for each dependency whose lower bound is not the version that is tested."""
    bounds = _versions(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"], ">=")
    pins = _versions([line for line in PINS.read_text().splitlines() if line and not line.startswith("#")], "==")
    return [
        f"pyproject.toml allows {name} {bound}, but {PINS.name} has {pins.get(name, 'no version of it')}"
        for name, bound in bounds.items()
        if name not in NOT_LOWERED and pins.get(name) != bound
    ]


def main(folder, *arguments):
    python = Path(folder, "bin", "python")
    if not python.exists():
        venv.create(folder, with_pip=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "rest.pth").write_text(sysconfig.get_path("purelib") + "\n")
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", "-r", PINS], check=True)
    chosen = arguments or [*(f"tests/{name}" for name in TESTS), *(f"--deselect=tests/{name}" for name in LEFT_OUT)]
    # The newer packages of this environment announce plugins that their old versions lack.
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    status = subprocess.run([python, "-m", "pytest", "-p", "xdist", *chosen], cwd=ROOT, env=environment).returncode
    sys.exit("\n".join(disagreements()) or status)


if __name__ == "__main__":
    main(*sys.argv[1:])
