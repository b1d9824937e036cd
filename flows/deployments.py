"""Serving a Prefect deployment for each flow and dataset."""

import asyncio
import tempfile

from prefect.runner import Runner
from prefect.types.entrypoint import EntrypointType

from .pipeline import FLOWS
from .workspace import Workspace

POLL_INTERVAL_SECONDS = 1
# The datasets that have a deployment before they are added, by flow name.
DEFAULT_DATASETS = {
    "acgan-pipeline": ("cacd", "morph", "utkface", "demo"),
    "cyclegan-pipeline": ("adult2child", "demo"),
    "acgan-ablations": ("morph",),
}


async def serve_deployments(workspace: Workspace, ready_message: str) -> None:
    """Execute the deployments' runs until cancelled. `ready_message` is printed once they are registered.

    A dataset that is added to `workspace` in the meantime gets its deployments too.
    """
    # The runner creates a temporary directory of a fixed name, which a second user could not write to.
    tempfile.tempdir = str(workspace.state_directory / "prefect")
    runner = Runner(name="faceage", query_seconds=POLL_INTERVAL_SECONDS, pause_on_shutdown=False)
    deployed: set[tuple[str, str]] = set()

    async def add_missing_deployments() -> None:
        added_datasets = workspace.read_pipelines().added
        for flow_name, (flow, fixed_parameters) in FLOWS.items():
            for dataset in (*DEFAULT_DATASETS.get(flow_name, ()), *added_datasets):
                if (flow_name, dataset) not in deployed:
                    # With an empty list, and not None, the UI's form opens on its list editor.
                    list_parameters = flow.parameters.properties.keys() & {"overrides", "grid"}
                    parameters: dict[str, object] = {name: [] for name in list_parameters}
                    parameters.update(fixed_parameters, dataset=dataset)
                    deployment = await flow.ato_deployment(
                        dataset, parameters=parameters, entrypoint_type=EntrypointType.MODULE_PATH
                    )
                    await runner.aadd_deployment(deployment)
                    deployed.add((flow_name, dataset))

    await add_missing_deployments()
    print(ready_message, flush=True)
    runner_task = asyncio.create_task(runner.start())
    while not runner_task.done():
        await asyncio.wait([runner_task], timeout=POLL_INTERVAL_SECONDS)
        await add_missing_deployments()
    runner_task.result()
