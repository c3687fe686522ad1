"""What a group is for. Its ranks can do either job; the role decides what gateways send it."""

from enum import StrEnum


class Role(StrEnum):
    BOTH = "both"  # it decodes, and prefills whatever no prefill group takes
    PREFILL = "prefill"  # it computes prompts and their first tokens, and never decodes

    @property
    def count_name(self) -> str:
        """What the number of such groups is called, in the settings and in /admin/scale."""
        return "prefill_replicas" if self is Role.PREFILL else "replicas"
