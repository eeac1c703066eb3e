import assert from "node:assert/strict";
import { test } from "node:test";
import { DownloadError } from "../src/errors.ts";
import { download } from "../src/files/download.ts";
import { type Fetch, fileUrl, folderUrl } from "../src/files/source.ts";

const FILE = Uint8Array.from({ length: 300 }, (_, index) => 1 + (index % 251));

function seeded(seed: number): (below: number) => number {
  return (below) => {
    seed = (Math.imul(seed, 1664525) + 1013904223) >>> 0;
    return (seed >>> 8) % below;
  };
}

/** Misbehaves at random for its first `faults` requests. */
function server(random: (below: number) => number, faults: number): Fetch {
  return async (_, { headers }) => {
    const fault = faults-- > 0 ? ["offline", "busy", "cut", "short", "flip", "long"][random(6)] : "none";
    if (fault === "offline") throw new TypeError("no network");
    if (fault === "busy") return new Response(null, { status: 503 });
    const start = random(2) ? Number(headers.Range?.slice(6, -1) ?? 0) : 0;
    const bytes = [...FILE.subarray(start), ...(fault === "long" ? [0] : [])];
    if (fault === "flip") bytes[random(bytes.length)] = 0;
    if (fault === "cut" || fault === "short") bytes.length = random(bytes.length);
    const body = new ReadableStream({
      pull(stream) {
        if (bytes.length) stream.enqueue(Uint8Array.from(bytes.splice(0, 1 + random(100))));
        else if (fault === "cut") stream.error(new TypeError("connection reset"));
        else stream.close();
      },
    });
    return new Response(body, { status: start ? 206 : 200 });
  };
}

test("a download gives the right bytes or a DownloadError, and two faults of any kind never stop it", async (t) => {
  t.mock.method(globalThis, "setTimeout", (end: () => void, length: number) => length < 30_000 && queueMicrotask(end));
  let refused = 0;
  for (let seed = 0; seed < 100; seed++) {
    const [data, faults] = [new Uint8Array(FILE.length), seed % 2 ? 2 : 12];
    const isSound = async () => data.every((byte, index) => byte === FILE[index]);
    const source = { url: "https://models.invalid/", fetch: server(seeded(seed), faults) };
    try {
      await download(source, { path: "file", sha256: "", data, isSound, onBytes() {} }, new AbortController().signal);
      assert.deepEqual(data, FILE);
    } catch (error) {
      assert.ok(error instanceof DownloadError && faults > 2, `seed ${seed}: ${error}`);
      refused++;
    }
  }
  assert.ok(refused > 0);
});

test("every way to name a folder gives one URL, and a file's name stays inside it", () => {
  for (const end of ["", "/", "/kilnlm.json", "/#top"]) {
    assert.equal(folderUrl(`https://models.invalid/a b${end}`), "https://models.invalid/a%20b/");
  }
  assert.equal(folderUrl("/models/a#b"), "file:///models/a%23b/");
  const url = fileUrl("https://models.invalid/a/?key=1", "https:other/%2e%2e/b?c");
  assert.equal(url.href, "https://models.invalid/a/https%3Aother/%252e%252e/b%3Fc?key=1");
});
