// Takes the waiting out of downloads: a pause ends at once, and a time limit only when a test says so.
{
  const LIMITS = [4000, 20000, 30000];
  const [set, clear] = [setTimeout, clearTimeout];
  const limits = new Map();
  globalThis.clock = {
    pauses: [],
    /** Lets the limits of that length run out, and says whether there were any. */
    expire: (length) => [...limits.values()].filter((limit) => limit.length === length && !limit.end()).length > 0,
  };
  globalThis.setTimeout = (end, length) => {
    if (!LIMITS.includes(length)) return clock.pauses.push(length) && set(end);
    const id = set(() => {});
    limits.set(id, { length, end });
    return id;
  };
  globalThis.clearTimeout = (id) => limits.delete(id) || clear(id);
}
