"""Chromium's WGSL compiler is stricter than wgpu's, above all about where a barrier may stand."""

from kernel_cases import bundle

COMPILE = """async (sources) => {
    const device = await (await navigator.gpu.requestAdapter()).requestDevice({ requiredFeatures: ["subgroups"] });
    const problems = [];
    for (const [name, code] of Object.entries(sources)) {
        const { messages } = await device.createShaderModule({ code }).getCompilationInfo();
        problems.push(...messages.map(({ lineNum, message }) => `${name}:${lineNum}: ${message}`));
    }
    return problems;
}"""


def as_f32(source):
    return source.replace("enable f16;", "").replace("<f16>", "<f32>")


def test_chromium_compiles_every_variant(blank_page):
    plans = (case["plan"] for case in bundle("webgpu")["cases"].values())
    sources = {name: kernel["source"] for plan in plans for name, kernel in plan["kernels"].items()}
    # The software adapter has no f16, so those kernels are held to every other rule with f32 in its place.
    sources = {name: as_f32(source) for name, source in sources.items()}
    assert sources
    problems = blank_page.evaluate(COMPILE, sources | {"broken": "fn"})
    assert [problem.split(":")[0] for problem in problems] == ["broken"], problems
