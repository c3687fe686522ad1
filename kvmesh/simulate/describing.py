"""What the reports of a comparison and of a sizing both say."""

from dataclasses import asdict, fields

from kvmesh.simulate.outcome import Outcome
from kvmesh.simulate.scenario import Scenario
from kvmesh.simulate.trace import Trace
from kvmesh.simulate.trials import Trial


def cluster_text(scenario: Scenario) -> str:
    text = (
        f"Groups: {scenario.groups}, each with {scenario.device_tokens:,} tokens on the device and "
        f"{scenario.host_tokens:,} on the host."
    )
    if scenario.prefill_groups:
        size = f"{scenario.prefill_group_size:g}× the size of the others"
        text += f" Prefill groups: {scenario.prefill_groups}, each {size}."
    return text


def targets_text(scenario: Scenario) -> str:
    return (
        f"a first token in {scenario.fair_first_token_seconds:g} s plus "
        f"{scenario.prompt_token_seconds * 1000:g} ms a prompt token, then "
        f"{scenario.token_seconds * 1000:g} ms a token"
    )


def figures(trial: Trial | None) -> dict[str, object]:
    if trial is None or trial.outcome is None:
        return dict.fromkeys(field.name for field in fields(Outcome))
    return asdict(trial.outcome)


def trace_json(trace: Trace) -> dict[str, object]:
    tokens = trace.input_tokens
    return {"requests": len(trace.requests), "seconds": trace.seconds, "input_tokens": tokens}
