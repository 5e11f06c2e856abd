"""What a check says. A rank returns it and the flow refuses, since only the node's first rank checks."""

from typing import Literal

from mstar.refusal import Refused

Verdict = Literal["allowed", "blocked", "failed"]


def refuse_unless_allowed(verdict: Verdict, what: str, param: str | None = None) -> None:
    field = f"{param}: " if param else ""
    if verdict == "blocked":
        raise Refused(f"{field}the guardrail blocked {what}", param, code="content_policy_violation")
    if verdict != "allowed":
        message = f"{field}the guardrail failed to check {what}; the server's log says why"
        raise Refused(message, param, status=500, code="guardrail_error")
