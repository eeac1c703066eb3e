"""The sampler's kernel cases, run by Chromium."""

import base64

import pytest
from kernel_cases import bundle
from kernel_runner import compare
from sampler_cases import SAMPLING

from kilnlm.plan import STATE

RUN = """async ({ plan, contents, rows }) => {
    const device = await (await navigator.gpu.requestAdapter()).requestDevice();
    device.pushErrorScope("validation");
    const { STORAGE, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;
    const buffers = {};
    for (const [name, { bytes }] of Object.entries(plan.buffers)) {
        buffers[name] = device.createBuffer({ size: bytes, usage: STORAGE | COPY_SRC | COPY_DST });
        const data = Uint8Array.from(atob(contents[name] ?? ""), (character) => character.charCodeAt(0));
        device.queue.writeBuffer(buffers[name], 0, data);
    }
    const encoder = device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    for (const launch of plan.stages.layers[0].launches) {
        const { source, writes } = plan.kernels[launch.kernel];
        const kinds = writes.map((written) => ({ type: written ? "storage" : "read-only-storage" }));
        const layout = device.createBindGroupLayout({
            entries: kinds.map((buffer, binding) => ({ binding, buffer, visibility: GPUShaderStage.COMPUTE })),
        });
        pass.setPipeline(device.createComputePipeline({
            layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }),
            compute: { module: device.createShaderModule({ code: source }) },
        }));
        const entries = launch.buffers.map((name, binding) => ({ binding, resource: { buffer: buffers[name] } }));
        pass.setBindGroup(0, device.createBindGroup({ layout, entries }));
        pass.dispatchWorkgroups(launch.groups, Math.ceil(rows / launch.rows_per_group));
    }
    pass.end();
    const staging = device.createBuffer({ size: buffers.out.size, usage: MAP_READ | COPY_DST });
    encoder.copyBufferToBuffer(buffers.out, 0, staging, 0, staging.size);
    device.queue.submit([encoder.finish()]);
    const error = await device.popErrorScope();
    if (error) throw new Error(error.message);
    await staging.mapAsync(GPUMapMode.READ);
    return [...new Uint8Array(staging.getMappedRange())];
}"""


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "sample small" else pytest.mark.thorough) for name in SAMPLING]
)
def test_chromium_samples_as_numpy_does(blank_page, name):
    case = bundle("webgpu")["cases"][name]
    arrays = case["contents"] | {STATE: case["state"]}
    contents = {name: base64.b64encode(array.tobytes()).decode() for name, array in arrays.items()}
    result = blank_page.evaluate(RUN, {"plan": case["plan"], "contents": contents, "rows": case["rows"]})
    compare(case, "out", bytes(result))
