"""Choosing a group for each request. Pure logic, shared by the gateway and the simulator."""

from kvmesh.router.routing.decision import Candidate, Decision
from kvmesh.router.routing.group_load import Flight
from kvmesh.router.routing.policies import create_policy
from kvmesh.router.routing.policy import Policy
from kvmesh.router.routing.router import Router
from kvmesh.router.routing.split import Fallback, Split
from kvmesh.router.routing.targets import TargetSettings

__all__ = [
    "Candidate",
    "Decision",
    "Fallback",
    "Flight",
    "Policy",
    "Router",
    "Split",
    "TargetSettings",
    "create_policy",
]
