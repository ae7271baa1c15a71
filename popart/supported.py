"""Which operators a model may use."""

from typing import NamedTuple

import onnx

from popart.importer.rules import RULES


class OperatorIdentifier(NamedTuple):
    domain: str
    type: str
    version: int


def getSupportedOperations(includeInternal: bool = False) -> list[OperatorIdentifier]:
    """The operators that have a rule, in each of their versions.

    `includeInternal` adds those of the standard that are expanded into others, by ONNX's own definition of them.
    """
    found = [OperatorIdentifier(domain, op_type, 1) for domain, op_type in RULES if domain]
    for schema in onnx.defs.get_all_schemas_with_history():
        expands = not schema.domain and (schema.has_function or schema.has_context_dependent_function)
        if (schema.domain, schema.name) in RULES or (includeInternal and expands):
            found.append(OperatorIdentifier("ai.onnx", schema.name, schema.since_version))
    return sorted(found)
