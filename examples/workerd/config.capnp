using Workerd = import "/workerd/workerd.capnp";

const config :Workerd.Config = (
  services = [(name = "chat", worker = .chat), (name = "assets", disk = "public")],
  sockets = [(name = "http", address = "127.0.0.1:8787", http = (), service = "chat")],
);

const chat :Workerd.Worker = (
  compatibilityDate = "2026-12-01",
  modules = [
    (name = "workerd/worker.js", esModule = embed "worker.js"),
    (name = "workerd/kilnlm", esModule = embed "../node_modules/kilnlm/runtime_web/dist/kilnlm.js"),
    (name = "public/model/wasm/simd.wasm", wasm = embed "../public/model/wasm/simd.wasm"),
  ],
  bindings = [(name = "ASSETS", service = "assets"), (name = "CHAT", durableObjectNamespace = "Chat")],
  durableObjectNamespaces = [(className = "Chat", uniqueKey = "chat")],
  durableObjectStorage = (inMemory = void),
);
