"""Imports point down the layers, and the heavy libraries load only when they are used."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import asympt

LAYERS = [
    {"_jaxprs", "_reporting"},
    {"_compiling"},
    {"_inputs", "_numerics"},
    {"_functions"},
    {"_derivatives"},
    {"_smoothness"},
    {"_integration"},
    {"_solving"},
    {"_laws"},
    {"_covariance", "_risk"},
    {"_checks"},
    {"_fitting"},
    {"_montecarlo"},
    {"_inference", "special", "random", "models", "theory", "decision", "bayes", "highdim"},
    {"plot"},
    {"__init__", "_api"},
    {"_demo", "__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
ROOT = Path(asympt.__file__).parent


def imported_parts(path):
    package = ".".join(("asympt", *path.relative_to(ROOT).parts[:-1]))
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            modules = [f"{base}.{alias.name}" for alias in node.names]
        else:
            continue
        for top, part, *_ in (f"{module}.__init__".split(".") for module in modules):
            if top == "asympt":
                yield part if part in LEVEL else "__init__"


def is_from_sibling(node):
    return isinstance(node, ast.ImportFrom) and node.level == 1 and node.module


def test_imports_point_down():
    upward = [
        f"{path.relative_to(ROOT)} imports {part}"
        for path in ROOT.rglob("*.py")
        for part in imported_parts(path)
        if LEVEL[part] > LEVEL[path.relative_to(ROOT).parts[0].removesuffix(".py")]
    ]
    assert not upward


def test_no_modules_import_each_other():
    graph = {}
    for path in ROOT.glob("*/*.py"):
        imports = [node for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if is_from_sibling(node)]
        graph[path] = [path.with_name(f"{node.module}.py") for node in imports]
    graphlib.TopologicalSorter(graph).prepare()


def test_import_turns_on_float64_and_loads_nothing_heavy():
    code = """
import sys, jax, asympt
assert jax.numpy.zeros(1).dtype == "float64"
assert "fit" in dir(asympt)
heavy = {"pandas", "narwhals", "optax", "tqdm", "matplotlib", "joblib", "scipy.stats", "scipy.optimize"}
print(*heavy & set(sys.modules))
"""
    assert not subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.strip()
