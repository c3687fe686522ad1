"""Choosing a group for each request. Pure logic, shared by the gateway and the simulator."""

from router.routing.decision import Candidate, Decision
from router.routing.group import Flight
from router.routing.policies import create_policy
from router.routing.policy import Policy
from router.routing.router import Router

__all__ = ["Candidate", "Decision", "Flight", "Policy", "Router", "create_policy"]
