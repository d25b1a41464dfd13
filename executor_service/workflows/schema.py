"""The JSON Schema of a workflow file, for editors.

`python -m executor_service.workflows.schema > docs/workflow.schema.json` writes the committed copy.
"""

import json
from typing import Any

import msgspec

from executor_service.nodes.loop_group import GroupSettings
from executor_service.nodes.registry import KIND_NAMES, kind_named
from executor_service.workflows.document import WorkflowKeys


def workflow_schema() -> dict[str, Any]:
    kinds = [kind_named(name) for name in KIND_NAMES]
    (workflow, *nodes), definitions = msgspec.json.schema_components(
        [WorkflowKeys, *(kind.keys for kind in kinds)]
    )
    for definition in definitions.values():
        # The loader reports other keys, and so does an editor.
        if "properties" in definition:
            definition["additionalProperties"] = False
    for kind in kinds:
        for key in (*kind.refused, *kind.ignored):
            definitions[kind.keys.__name__]["properties"].pop(key, None)
    del definitions["ApprovalKeys"]["properties"]["timeout"]
    for holder in (WorkflowKeys, GroupSettings):
        definitions[holder.__name__]["properties"]["nodes"]["items"] = {"$ref": "#/$defs/Node"}
    # Choosing by the kind's key gives an editor one set of errors to show, rather than one a kind.
    definitions["Node"] = {
        "type": "object",
        "oneOf": [{"required": [name]} for name in KIND_NAMES],
        "allOf": [
            {"if": {"required": [name]}, "then": node}
            for name, node in zip(KIND_NAMES, nodes, strict=True)
        ],
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **workflow,
        "$defs": definitions,
    }


def schema_text() -> str:
    return json.dumps(workflow_schema(), indent=1) + "\n"


if __name__ == "__main__":
    print(schema_text(), end="")
