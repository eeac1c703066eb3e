import assert from "node:assert/strict";
import { test } from "node:test";
import { setImmediate as turn } from "node:timers/promises";
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import { Floor } from "../src/floor.ts";
import { Streams } from "../src/streams.ts";
import { collect, seeded } from "./scripted.ts";

/** Every stream counts up to `length`, in messages of any size, and then ends or throws `failure`. */
function counting(batch: number, length: number, random: () => number, failure?: Error) {
  const backend = { made: 0, asked: 0, closed: new Set<number>() };
  const send = async (stream: number, count: number) => {
    const end = backend.made + count;
    while (backend.made < Math.min(end, length)) {
      if (random() < 0.5) await turn();
      const size = Math.ceil(random() * (Math.min(end, length) - backend.made));
      const items = Array.from({ length: size }, () => backend.made++);
      streams.deliver(stream, items);
    }
    if (end > length && failure) throw failure;
    return end <= length;
  };
  let last: Promise<unknown> = Promise.resolve();
  const call = async (method: string, stream: number, count: number) => {
    if (method === "close") return backend.closed.add(stream);
    backend.asked += count;
    last = last.catch(() => {}).then(() => send(stream, count));
    return last;
  };
  const streams = new Streams(call as never, batch);
  return { backend, read: (stream: number, signal?: AbortSignal) => streams.read<number>(stream, signal, () => {}) };
}

test("items come in order and ahead of a failure, and few are asked for early", async () => {
  for (let seed = 0; seed < 200; seed++) {
    const random = seeded(seed * 1000);
    const [batch, length, failure] = [1 + (seed % 4), Math.floor(20 * random()), seed % 3 ? undefined : new Error()];
    const { backend, read } = counting(batch, length, random, failure);
    let seen = 0;
    const readAll = async () => {
      for await (const item of read(1)) {
        assert.equal(item, seen++);
        assert.ok(backend.asked <= seen + 2 * (batch - 1));
        if (random() < 0.3) await turn();
      }
    };
    assert.equal(await readAll().catch((error) => error), failure);
    assert.deepEqual([seen, [...backend.closed]], [length, [1]]);
  }
});

test("a reader that is slow but steady keeps the floor, and one that stops loses it", async (t) => {
  t.mock.timers.enable({ apis: ["setTimeout", "Date"] });
  const [floor, served] = [new Floor(), new Set<number>()];
  const pull = (_method: string, stream: number, count = 0) =>
    floor.run(stream, async () => {
      served.add(stream);
      streams.deliver(stream, Array(count).fill(0));
      return true;
    });
  const streams = new Streams(pull as never, 8);
  const [slow, waiting] = [1, 2].map((stream) => streams.read(stream, undefined, () => {}));
  await slow.next();
  const first = waiting.next();
  for (let read = 0; read < 40; read++) {
    await turn();
    t.mock.timers.tick(read < 20 ? 50 : 200);
    await slow.next();
  }
  assert.deepEqual([...served], [1]);
  await turn();
  t.mock.timers.tick(250);
  assert.equal((await first).value, 0);
});

test("a stream that is dropped is closed, whether or not it was begun, and one that is held is not", async () => {
  setFlagsFromString("--expose-gc");
  const { backend, read } = counting(4, 50, seeded(0));
  const { signal } = new AbortController();
  const held = read(1, signal);
  read(2, signal);
  await read(3, signal).next();
  for (let tries = 0; tries < 50 && backend.closed.size < 2; tries++) await turn(runInNewContext("gc")());
  assert.deepEqual([...backend.closed].sort(), [2, 3]);
  assert.equal((await collect(held)).at(-1), 49);
});
