"""Changes to a WGSL plan that steer which variants a runtime takes."""


def decode_only(plan):
    """Fewer kernels for a software adapter to compile."""
    keep_programs(plan, plan["stages"]["layers"][:1])


def keep_programs(plan, programs):
    plan["stages"]["layers"] = programs
    used = {each.get("choice") for stage in plan["stages"].values() for one in stage for each in one["launches"]}
    plan["choices"] = {name: choice for name, choice in plan["choices"].items() if name in used}


def prefer(plan, *names):
    """Where a choice has one of these variants, no device can use those before the first that it has."""
    for choice in plan["choices"].values():
        listed = [variant["name"] for variant in choice["variants"]]
        for variant in choice["variants"][: next((listed.index(name) for name in names if name in listed), 0)]:
            variant["needs"].append("unheard of")


def spoil(plan, choice, variant, old, new):
    """Change the source of a variant's last kernel."""
    [launches] = (each["launches"] for each in plan["choices"][choice]["variants"] if each["name"] == variant)
    kernel = plan["kernels"][launches[-1]["kernel"]]
    assert old in kernel["source"]
    kernel["source"] = kernel["source"].replace(old, new, 1)
