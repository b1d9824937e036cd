"""Deciding which version of a registered model holds the alias `champion`."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion

CHAMPION_ALIAS = "champion"
# The tags of a model version. Existing registries hold these names.
COMPARISON_KEY_TAG = "contest"
VALIDATION_ERROR_TAG = "validation_error"
FAILED_CHECKS_TAG = "objections"
# The tag of a registered model that holds the last version promoted by a run. Any other holder is manual.
PROMOTED_VERSION_TAG = "promoted_version"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    """A version's validation result. `comparison_key` is a hash of the estimator and the faces behind it."""

    comparison_key: str
    validation_error: float | None
    failed_checks: list[str]


@dataclass(frozen=True)
class Decision:
    """Whether a version takes the alias, and why, as a clause."""

    is_promoted: bool
    reason: str


def get_champion(client: MlflowClient, name: str) -> str | None:
    """Return the number of the version of the registered model `name` that holds the alias, or None."""
    version = client.get_registered_model(name).aliases.get(CHAMPION_ALIAS)
    return None if version is None else str(version)


def format_model_uri(version: ModelVersion) -> str:
    """Return the URI `models:/<name>/<number>` of `version`."""
    return f"models:/{version.name}/{version.version}"


def update_champion_alias(
    client: MlflowClient,
    version: ModelVersion,
    verdict: Verdict,
    challenge_champion: Callable[[ModelVersion], Decision],
) -> None:
    """Record `verdict` on `version`, promote it if it deserves the alias, and describe the decision.

    `challenge_champion` compares `version` with the champion that it is given. Nothing happens if `verdict`
    is already recorded, and an alias that was set or deleted manually changes only for a new version.
    """
    name = version.name
    number = str(version.version)
    tags = {
        COMPARISON_KEY_TAG: verdict.comparison_key,
        VALIDATION_ERROR_TAG: str(verdict.validation_error),
        FAILED_CHECKS_TAG: "; ".join(verdict.failed_checks) or "none",
    }
    recorded_tags = client.get_model_version(name, number).tags
    if tags.items() <= recorded_tags.items():
        return
    champion = get_champion(client, name)
    is_new = FAILED_CHECKS_TAG not in recorded_tags
    is_manual = champion != client.get_registered_model(name).tags.get(PROMOTED_VERSION_TAG)

    if champion == number:
        if verdict.failed_checks:
            _describe_version(
                client, version, f"Champion, but it now fails the criteria: {tags[FAILED_CHECKS_TAG]}."
            )
        else:
            _describe_version(client, version, "Champion, and it meets the criteria.")
    else:
        if verdict.failed_checks:
            decision = Decision(False, f"it does not qualify: {tags[FAILED_CHECKS_TAG]}")
        elif is_manual and not is_new:
            decision = Decision(
                False, "the alias was changed manually, and only a newly trained version moves it"
            )
        elif champion is None:
            decision = Decision(True, "it qualifies, and no version held the alias")
        else:
            decision = challenge_champion(client.get_model_version(name, champion))
        if decision.is_promoted:
            promote_version(client, version, decision.reason)
            client.set_registered_model_tag(name, PROMOTED_VERSION_TAG, number)
        else:
            remedy = f"To move the alias anyway: faceage promote {format_model_uri(version)}"
            _describe_version(
                client, version, f"Not promoted to champion, because {decision.reason}. {remedy}"
            )
    # These are written last, so that an interrupted decision is repeated.
    for tag, value in tags.items():
        client.set_model_version_tag(name, number, tag, value)


def promote_version(client: MlflowClient, version: ModelVersion, reason: str) -> None:
    """Move the alias to `version`, and put the clause `reason` in its description and the last holder's."""
    previous_champion = get_champion(client, version.name)
    client.set_registered_model_alias(version.name, CHAMPION_ALIAS, version.version)
    _describe_version(client, version, f"Promoted to champion, because {reason}.")
    if previous_champion not in (None, str(version.version)):
        description = (
            f"Replaced as champion by version {version.version}, which was promoted because {reason}."
        )
        client.update_model_version(version.name, str(previous_champion), description)


def _describe_version(client: MlflowClient, version: ModelVersion, description: str) -> None:
    client.update_model_version(version.name, version.version, description)
    logger.info(f"{format_model_uri(version)}: {description}")
