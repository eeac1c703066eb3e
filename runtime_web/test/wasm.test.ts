import assert from "node:assert/strict";
import { test } from "node:test";
import { DeviceLostError } from "../src/errors.ts";
import { STATE } from "../src/plan.ts";
import { WasmDevice } from "../src/wasm/device.ts";

test("a lost device keeps its reason once it is closed, for the streams that were left on it", async (t) => {
  const exports = { __stack_pointer: {}, __indirect_function_table: { grow() {} } };
  t.mock.method(WebAssembly, "compile", async () => ({}));
  t.mock.method(WebAssembly, "instantiate", async () => ({ exports }));
  const device = new WasmDevice({ threads: 1 });
  const plan = { buffers: { [STATE]: { bytes: 4, tensors: [] } }, kernels: {}, stages: {} };
  await device.start({ read() {} } as never, plan as never);

  // The plan has no such launch.
  device.submit(new Int32Array(1), [{ launches: [{ kernel: "matmul" } as never], rows: 1 }]);
  await assert.rejects(device.wait(), DeviceLostError);
  device.close();
  await assert.rejects(device.wait(), DeviceLostError);
});
