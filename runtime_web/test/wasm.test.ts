import assert from "node:assert/strict";
import { type TestContext, test } from "node:test";
import { DeviceLostError } from "../src/errors.ts";
import { STATE } from "../src/plan.ts";
import { WasmDevice } from "../src/wasm/device.ts";

const launches = [0, 1, 2].map(() => ({ kernel: "matmul", buffers: [], groups: 1, rows_per_group: 1 }));

/** A device whose module only counts its calls. */
async function started(t: TestContext) {
  const run = t.mock.fn();
  const table = { grow() {}, set() {} };
  const exports = { __stack_pointer: {}, __indirect_function_table: table, matmul() {}, kilnlm_run: run };
  t.mock.method(WebAssembly, "compile", async () => ({}));
  t.mock.method(WebAssembly, "instantiate", async () => ({ exports }));
  const device = new WasmDevice({ threads: 1 });
  const buffers = { [STATE]: { bytes: 4, tensors: [] } };
  const plan = { buffers, kernels: { matmul: {} }, stages: { layers: [{ launches }] } };
  await device.start({ read() {} } as never, plan as never);
  return { device, run };
}

test("only a program's tail leaves out the rows that nobody reads", async (t) => {
  const { device, run } = await started(t);
  for (const tail of [2, undefined]) device.submit(new Int32Array(1), [{ launches, rows: 70, tail, unread: 69 }]);
  await device.wait();
  assert.deepEqual(
    run.mock.calls.map((call) => call.arguments.at(-1)),
    [0n, 0n, 69n, 0n, 0n, 0n],
  );
});

test("a lost device keeps its reason once it is closed, for the streams that were left on it", async (t) => {
  const { device } = await started(t);
  // The plan has no such launch.
  device.submit(new Int32Array(1), [{ launches: [{ kernel: "other" } as never], rows: 1 }]);
  await assert.rejects(device.wait(), DeviceLostError);
  device.close();
  await assert.rejects(device.wait(), DeviceLostError);
});
