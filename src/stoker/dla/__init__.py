"""Planning for a Jetson's DLA: placement with reasons, exact rewrites, export, and subgraphs for an engine."""

from stoker.dla.exporting import export
from stoker.dla.planning import Plan, plan
from stoker.dla.report import to_json, to_text

__all__ = ["Plan", "export", "plan", "to_json", "to_text"]
