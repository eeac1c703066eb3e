import assert from "node:assert/strict";
import { test } from "node:test";
import { Model } from "../src/model.ts";

test("dispose ends a worker that never answers", async (t) => {
  t.mock.method(AbortSignal, "timeout", () => AbortSignal.abort());
  const connection = { call: () => new Promise(() => {}), close: t.mock.fn() };
  await new Model(connection as never, { info: {} } as never, {} as never).dispose();
  assert.equal(connection.close.mock.callCount(), 1);
});
