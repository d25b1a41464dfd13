"""A run's labels: those of its config, and those that it was started with."""

from collections.abc import Mapping

from service_kit.errors import InvalidArgument

MAX_LABELS = 32
MAX_LABEL_CHARACTERS = 200


def run_labels(configured: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    labels = {**configured, **given}
    if len(labels) > MAX_LABELS:
        raise InvalidArgument(f"a run may have {MAX_LABELS} labels, not {len(labels)}")
    for key, value in labels.items():
        too_long = max(len(key), len(value)) > MAX_LABEL_CHARACTERS
        if not key or too_long or "\0" in key + value:
            raise InvalidArgument(
                f"label {key[:40]!r} needs a name, and name and value may each have "
                f"{MAX_LABEL_CHARACTERS} characters of text"
            )
    return labels
