"""Puts variants in the place of the portable launches that a plan's programs hold."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from kilnlm.plan import Choice, Kernel, Launch, Plan, Variant

Roles = dict[str, str]
"""The buffer that plays each role in one use of an operator."""


def uses_of(plan: Plan, name: str) -> Iterator[Roles]:
    for program in (program for programs in plan["stages"].values() for program in programs):
        for index, launch in enumerate(program["launches"]):
            if launch.get("choice") == name:
                yield _roles(plan["choices"][name], program["launches"][index:])


def launches_of(variant: Variant, roles: Roles) -> list[Launch]:
    return [{**each, "buffers": [roles.get(role, role) for role in each["buffers"]]} for each in variant["launches"]]


def kernels_of(plan: Plan, launches: Iterable[Launch]) -> dict[str, Kernel]:
    return {launch["kernel"]: plan["kernels"][launch["kernel"]] for launch in launches}


def with_variants(plan: Plan, picks: Mapping[str, str]) -> Plan:
    """A plan with no choices left, and only the kernels that it launches. A choice with no pick stays portable."""
    result = plan.copy()
    choices = result.pop("choices", {})

    def replaced(launches: list[Launch]) -> Iterator[Launch]:
        index = 0
        while index < len(launches):
            name, count, new = launches[index].get("choice", ""), 1, [launches[index]]
            if name in choices and name in picks:
                variants = choices[name]["variants"]
                variant = next(each for each in variants if each["name"] == picks[name])
                count, new = len(variants[0]["launches"]), launches_of(variant, _roles(choices[name], launches[index:]))
                if any(launch.get("ends_submit") for launch in launches[index : index + count]):
                    new[-1]["ends_submit"] = True
            yield from new
            index += count

    result["stages"] = {
        stage: [{**program, "launches": list(replaced(program["launches"]))} for program in programs]
        for stage, programs in plan["stages"].items()
    }
    programs = (program for programs in result["stages"].values() for program in programs)
    result["kernels"] = kernels_of(plan, (launch for program in programs for launch in program["launches"]))
    return result


def _roles(choice: Choice, launches: Sequence[Launch]) -> Roles:
    """`launches` starts with a use of the portable variant, whose buffers line up with that variant's roles."""
    pairs = zip(choice["variants"][0]["launches"], launches, strict=False)
    return {role: name for model, real in pairs for role, name in zip(model["buffers"], real["buffers"], strict=True)}
