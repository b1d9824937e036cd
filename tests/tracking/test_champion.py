from itertools import count

import pytest
from mlflow import MlflowClient

from faceage.tracking.champion import Decision, Verdict, get_champion, update_champion_alias

MODEL_NUMBERS = count()


class Registry:
    """A registered model whose challengers win if their validation error is lower."""

    def __init__(self, client):
        self.client = client
        self.name = client.create_registered_model(f"model-{next(MODEL_NUMBERS)}").name
        self.challenge_count = 0

    def add_version(self, error, *failed_checks):
        version = self.client.create_model_version(self.name, "unused")
        return self.register_version(version.version, error, *failed_checks)

    def register_version(self, number, error, *failed_checks):
        """Record a verdict on the version `number`, and return the champion."""

        def challenge_champion(champion):
            self.challenge_count += 1
            return Decision(
                error < float(champion.tags["validation_error"]), f"of version {champion.version}"
            )

        version = self.client.get_model_version(self.name, number)
        update_champion_alias(
            self.client, version, Verdict("key", error, list(failed_checks)), challenge_champion
        )
        return get_champion(self.client, self.name)

    def get_description(self, number):
        return self.client.get_model_version(self.name, number).description


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    uri = f"sqlite:///{tmp_path_factory.mktemp('registry')}/mlflow.db"
    return MlflowClient(uri, uri)


@pytest.fixture
def registry(client):
    return Registry(client)


def test_alias_moves_only_to_qualified_winner_and_descriptions_give_reasons(registry):
    assert registry.add_version(1.0, "its KID is too high") is None
    assert registry.add_version(4.0) == "2"
    assert registry.add_version(9.0) == "2"
    assert registry.add_version(3.0) == "4"
    assert "does not qualify: its KID is too high" in registry.get_description(1)
    assert registry.get_description(2).startswith("Replaced as champion by version 4")
    assert registry.get_description(3).endswith(f"faceage promote models:/{registry.name}/3")
    assert registry.get_description(4) == "Promoted to champion, because of version 2."


def test_repeated_registration_compares_nothing(registry):
    registry.add_version(4.0)
    registry.add_version(9.0)
    assert registry.register_version(2, 9.0) == "1" and registry.challenge_count == 1


def test_rollback_stays_until_new_version_wins(registry, client):
    registry.add_version(4.0)
    registry.add_version(3.0)
    client.set_registered_model_alias(registry.name, "champion", "1")
    assert registry.register_version(2, 3.0) == "1"
    assert registry.register_version(2, 2.0) == "1"  # Evaluated again, with other settings.
    assert registry.register_version(1, 4.0, "it fails a raised limit") == "1"
    assert registry.add_version(5.0) == "1"
    assert registry.add_version(3.5) == "4"


def test_deleted_alias_is_not_restored_for_existing_version(registry, client):
    registry.add_version(4.0)
    client.delete_registered_model_alias(registry.name, "champion")
    assert registry.register_version(1, 3.0) is None


def test_version_is_promoted_once_it_meets_changed_criteria(registry):
    assert registry.add_version(4.0, "kid was not measured") is None
    assert registry.register_version(1, 4.0) == "1"


def test_interrupted_comparison_is_repeated(registry, client):
    def interrupt(champion):
        raise KeyboardInterrupt

    registry.add_version(4.0)
    version = client.create_model_version(registry.name, "unused")
    with pytest.raises(KeyboardInterrupt):
        update_champion_alias(client, version, Verdict("key", 3.0, []), interrupt)
    assert registry.register_version(2, 3.0) == "2"
