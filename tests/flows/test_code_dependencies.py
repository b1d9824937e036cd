"""dvc.yaml lists all the code that can change a stage's output, and not the code that cannot."""

import ast
import inspect
from pathlib import Path

import pytest

from faceage.flows import stages
from faceage.flows.stage_context import StageContext
from faceage.flows.workspace_setup import PACKAGE_DIRECTORY

# Modules and packages that cannot change an output, by reason.
EXEMPT_PATHS = [
    PACKAGE_DIRECTORY / path
    for paths in (
        ("errors.py", "progress.py", "flows"),  # Messages and orchestration.
        ("runtime/devices.py", "runtime/environment.py", "runtime/parallel.py", "runtime/ray_cluster.py"),
        ("settings",),  # A stage's params pin the values.
        ("storage", "data/jpeg_index.py"),  # Versioned formats, and byte offsets that are verified.
        ("generation/sample_grid.py",),  # Previews.
    )
    for path in paths
]


def iter_imported_paths(tree, directory):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = [directory, *directory.parents][node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                candidates = base / f"{alias.name}.py", base.with_suffix(".py"), base / "__init__.py"
                yield from [path for path in candidates if path.exists()][:1]


def is_covered(path, parents):
    return any(map(path.is_relative_to, parents))


def compute_import_closure(stage):
    function = stages.STAGE_FUNCTIONS[stage]
    module = ast.parse(Path(inspect.getfile(function)).read_text())
    functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    entry_point = functions[function.__name__]
    helpers = [functions[node.id] for node in ast.walk(entry_point) if getattr(node, "id", "") in functions]
    pending = [
        path
        for tree in (entry_point, *helpers)
        for path in iter_imported_paths(tree, PACKAGE_DIRECTORY / "flows")
    ]
    if stage != "evaluate":  # Training imports evaluation only to check early that it will work.
        pending = [path for path in pending if path.parent.name != "evaluation"]
    closure = set()
    while pending:
        path = pending.pop()
        if path not in closure and not is_covered(path, EXEMPT_PATHS):
            closure.add(path)
            pending += iter_imported_paths(ast.parse(path.read_text()), path.parent)
    return closure


@pytest.mark.parametrize("stage", stages.STAGE_FUNCTIONS)
def test_stage_depends_on_all_code_that_it_imports(workspace, stage):
    dependencies = StageContext(workspace, stage, "mine", "acgan").list_code_dependencies()
    closure = compute_import_closure(stage)
    assert closure
    assert [path for path in dependencies if not path.exists()] == []
    assert sorted(str(path) for path in closure if not is_covered(path, dependencies)) == []


@pytest.mark.parametrize("stage", [stage for stage in stages.STAGE_FUNCTIONS if stage != "evaluate"])
def test_editing_inference_or_evaluation_reruns_no_stage_up_to_training(workspace, stage):
    dependencies = StageContext(workspace, stage, "mine", "acgan").list_code_dependencies()
    paths = [PACKAGE_DIRECTORY / "generation" / "synthetic_image.py"]
    for package in ("inference", "evaluation", "tracking", "benchmarks"):
        paths += (PACKAGE_DIRECTORY / package).rglob("*.py")
    assert [path for path in paths if is_covered(path, dependencies)] == []
