"""Which operators a model may use."""

from typing import NamedTuple

import onnx

from popart.importer.rules import RULES


class OperatorIdentifier(NamedTuple):
    domain: str
    type: str
    version: int


def getSupportedOperations(includeInternal: bool = False) -> list[OperatorIdentifier]:
    """The operators that have a rule, in each of their versions. There are no internal ones to include."""
    found = [OperatorIdentifier(domain, op_type, 1) for domain, op_type in RULES if domain]
    for schema in onnx.defs.get_all_schemas_with_history():
        if (schema.domain, schema.name) in RULES:
            found.append(OperatorIdentifier("ai.onnx", schema.name, schema.since_version))
    return sorted(found)
