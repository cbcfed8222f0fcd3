"""Brings the JSON of an older portable graph to today's version. `graph_format.py` describes the document.

When a primitive changes, say here how its stored nodes are to be read. `tests/formats` holds engines of each version.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

GRAPH_VERSION = 2

Json = dict[str, Any]


def _nodes(graph: Json) -> Iterator[Json]:
    """Every node, those in the bodies of If and Loop too."""
    for node in graph["nodes"]:
        yield node
        for field in node["fields"].values():
            if isinstance(field, dict) and "nodes" in field:
                yield from _nodes(field)


def _attention_with_a_bias(node: Json) -> None:
    node["fields"]["mods"] = [{"op": "add", "place": 0} for _ in node["inputs"][3:]]


def _renamed_nms(node: Json) -> None:
    node["primitive"] = "NMS"


_NODES_OF_VERSION_1: dict[str, Callable[[Json], None]] = {
    "Attention": _attention_with_a_bias,
    "Suppress": _renamed_nms,
}
"""By the name that a primitive had, a function that edits its node in place."""


def _from_version_1(document: Json) -> None:
    for node in _nodes(document["model"]["graph"]):
        if (edit := _NODES_OF_VERSION_1.get(node["primitive"])) is not None:
            edit(node)


_MIGRATIONS = {1: _from_version_1}
READABLE_VERSIONS = (*_MIGRATIONS, GRAPH_VERSION)


def migrate(document: Json) -> None:
    """Edit a document of a readable version in place."""
    for version in range(document["version"], GRAPH_VERSION):
        _MIGRATIONS[version](document)
