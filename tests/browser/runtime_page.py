"""Drives the runtime's public API in a blank page."""

MODEL = "models/tiny/"
MANIFEST = f"{MODEL}kilnlm.json"
SHARD = f"{MODEL}weights/00000.safetensors"
BATCH = 72

HELPERS = """async () => {
  globalThis.kilnlm = await import("./kilnlm.js");
  globalThis.collect = async (stream) => (await Array.fromAsync(stream)).flatMap((chunk) => chunk.token_ids);
  globalThis.failure = (work) => work.then(
    () => "no error",
    (error) => {
      const ours = error instanceof kilnlm.KilnError;
      if (ours !== (error.constructor === kilnlm[error.name])) throw new Error(`${error} has lost its class`);
      return `${error.name}: ${error.message}`;
    },
  );
}"""


class Runtime:
    """Scripts see `kilnlm`, `model`, `collect(stream)` for its ids and `failure(promise)` for its error."""

    def __init__(self, page, server, worker, device="webgpu"):
        self.page, self.server, self.worker, self.device = page, server, worker, device

    def open(self):
        self.page.goto(self.server.blank_url)
        self.page.evaluate(HELPERS)
        return self

    def try_load(self, url=MODEL, **options):
        script = "([url, options]) => failure(kilnlm.load(url, options).then((loaded) => globalThis.model = loaded))"
        return self.open().run(script, [url, {"worker": self.worker, "device": self.device} | options])

    def load(self, url=MODEL, **options):
        outcome = self.try_load(url, **options)
        assert outcome == "no error", outcome
        return self

    def run(self, script, argument=None):
        return self.page.evaluate(script, argument)

    def start_load(self, **options):
        """Leaves its result in `outcome`, its reports in `reports`, and its controller in `stop`."""
        script = """([url, options]) => {
          Object.assign(globalThis, { reports: [], stop: new AbortController() });
          const hooks = { signal: stop.signal, onProgress: (report) => reports.push(report) };
          globalThis.outcome = failure(kilnlm.load(url, { ...options, ...hooks }).then((m) => globalThis.model = m));
        }"""
        self.open().run(script, [MODEL, {"worker": self.worker, "device": self.device} | options])
        return self

    def wait_until(self, condition):
        """Polls a function of the test's, while the page's events keep coming."""
        for _ in range(6000):
            if condition():
                return
            self.page.wait_for_timeout(20)
        raise TimeoutError

    def fingerprint(self):
        """It depends on every weight that is not a row of the embedding."""
        return self.run("async () => [...(await model.logits([5, 6, 7]))[2]]")

    def on_gpu_thread(self, script):
        return (self.page.workers[-1] if self.worker else self.page).evaluate(script)

    def generate(self, prompt, **options):
        return self.run("([prompt, options]) => collect(model.generate(prompt, options))", [prompt, options])

    def counts_during(self, action):
        before = self.on_gpu_thread("probe.counts")
        action()
        return {name: count - before[name] for name, count in self.on_gpu_thread("probe.counts").items()}


def assert_refused(error, kind, words):
    assert error.startswith(f"{kind}: ") and words in error, error


def ids_of(chunks):
    return [token for chunk in chunks for token in chunk.token_ids]


def prompt_of(length, step=7):
    return [3 + index * step % 290 for index in range(length)]
