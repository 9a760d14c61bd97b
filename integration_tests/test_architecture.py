"""The rules of docs/architecture.md."""

import ast
import inspect
import subprocess
import sys
from collections import Counter
from pathlib import Path

import ax
import pytest

import ax_rho

PACKAGE = Path(ax_rho.__file__).parent
MODULES = {
    path.relative_to(PACKAGE): ast.parse(path.read_text("utf-8"))
    for path in sorted(PACKAGE.rglob("*.py"))
    if "tests" not in path.parts[len(PACKAGE.parts) :] and path != PACKAGE / "__init__.py"
}
LAYERS = [
    {"errors"},
    {"files", "cache", "linalg"},
    {"data"},
    {"models"},
    {"inference"},
    {"limits"},
    {"allocators"},
    {"decision"},
    {"batch"},
    {"ax_bridge"},
    {"analysis", "extension"},
    {"options"},
    {"strategies", "client"},
    {"comparison"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def home(path):
    return path.parts[0].removesuffix(".py")


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_downwards():
    upwards = [
        f"{path} imports {name}"
        for path, tree in MODULES.items()
        for name in imported(tree)
        if name.startswith("ax_rho.")
        and (other := name.split(".")[1]) != home(path)
        and LEVEL[other] >= LEVEL[home(path)]
    ]
    assert upwards == []


def test_models_inference_and_limits_see_only_the_evidence():
    beyond = ("ax_rho.data.snapshot.", "ax_rho.data.workers")
    strays = [
        f"{path} imports {name}"
        for path, tree in MODULES.items()
        for name in imported(tree)
        if home(path) in ("models", "inference", "limits", "allocators") and name.startswith(beyond)
    ]
    assert strays == []


def test_no_two_files_share_a_name():
    counts = Counter(path.name for path in MODULES if path.name != "__init__.py")
    assert [name for name, count in counts.items() if count > 1] == []


def test_comparison_is_loaded_only_when_it_is_used():
    program = (
        "import sys, ax_rho; assert 'ax_rho.comparison' not in sys.modules;"
        "assert ax_rho.compare is ax_rho.comparison.compare"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def private_names(tree):
    found = set()
    for node in ast.walk(tree):
        name = getattr(node, "attr", None) or getattr(node, "name", None)
        if isinstance(node, ast.Constant):
            name = node.value
        if isinstance(name, str) and name[:1] == "_" and name[:2] != "__" and name.isidentifier():
            found.add(name)
    return found


def test_private_ax_names_stay_in_the_bridge():
    folders = ["api", "core", "generation_strategy", "orchestration", "adapter"]
    files = (f for folder in folders for f in Path(ax.__file__).with_name(folder).glob("*.py"))
    of_ax = set().union(*(private_names(ast.parse(file.read_text("utf-8"))) for file in files))
    # Ax asks subclasses to use or define these, and the other two are our own words too.
    of_ax -= {"_", "_create_analysis_card", "_should_stop_optimization", "_values", "_parameter"}
    strays = {}
    for path, tree in MODULES.items():
        defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        if home(path) != "ax_bridge":
            strays[str(path)] = (private_names(tree) - defined) & of_ax
    assert {path: names for path, names in strays.items() if names} == {}


@pytest.mark.parametrize("kind", ["rho", "top_two", "real", "uniform", "make"])
def test_help_shows_every_option_with_its_default(kind):
    function = getattr(ax_rho, f"{kind}_strategy")
    parameters = inspect.signature(function).parameters
    assert parameters["confidence"].default == 0.99 and "options" not in parameters
    assert [name for name in parameters if f"    {name}: " not in function.__doc__] == []


def public_callables():
    for name in ax_rho.__all__:
        value = getattr(ax_rho, name)
        yield name, value
        for member in vars(value) if name == "BatchClient" else ():
            verb = getattr(value, member)
            if member[0] != "_" and callable(verb) and verb.__module__.startswith("ax_rho"):
                yield member, verb


def test_public_names_are_documented_with_their_arguments_and_an_example():
    lacking = []
    for name, value in public_callables():
        text = value.__doc__ or ""
        if inspect.isfunction(value):
            arguments = [a for a in inspect.signature(value).parameters if a != "self"]
            lacking += [f"{name}: {a}" for a in arguments if f" {a}: " not in text]
            lacking += [f"{name}: example"] * (">>>" not in text)
        elif not text or text.startswith(f"{name}("):
            lacking.append(name)
    assert lacking == []
