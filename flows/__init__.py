"""The entry points: the command line, the workspace, and the Prefect flows that drive DVC."""

from ..runtime.environment import configure_pipeline_libraries

configure_pipeline_libraries()
