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
    (error) => `${error instanceof kilnlm.KilnError ? "KilnError" : error.name}: ${error.message}`,
  );
}"""


class Runtime:
    """Scripts see `kilnlm`, `model`, `collect(stream)` for its ids and `failure(promise)` for its error."""

    def __init__(self, page, server, worker):
        self.page, self.server, self.worker = page, server, worker

    def open(self):
        self.page.goto(self.server.blank_url)
        self.page.evaluate(HELPERS)
        return self

    def try_load(self, url=MODEL, **options):
        script = "([url, options]) => failure(kilnlm.load(url, options).then((loaded) => globalThis.model = loaded))"
        return self.open().run(script, [url, {"worker": self.worker} | options])

    def load(self, url=MODEL, **options):
        assert self.try_load(url, **options) == "no error"
        return self

    def run(self, script, argument=None):
        return self.page.evaluate(script, argument)

    def on_gpu_thread(self, script):
        return (self.page.workers[-1] if self.worker else self.page).evaluate(script)

    def generate(self, prompt, **options):
        return self.run("([prompt, options]) => collect(model.generate(prompt, options))", [prompt, options])

    def counts_during(self, action):
        before = self.on_gpu_thread("probe.counts")
        action()
        return {name: count - before[name] for name, count in self.on_gpu_thread("probe.counts").items()}


def ids_of(chunks):
    return [token for chunk in chunks for token in chunk.token_ids]


def prompt_of(length, step=7):
    return [3 + index * step % 290 for index in range(length)]
