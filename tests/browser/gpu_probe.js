// Watches and steers WebGPU on the thread that runs it, through `globalThis.probe`.
if (globalThis.GPU) {
  const probe = {
    device: null,
    counts: {
      dispatches: 0,
      buffers: 0,
      bindGroups: 0,
      pipelines: 0,
      writes: 0,
      bytesWritten: 0,
      bytesRead: 0,
      submits: 0,
    },
    /** Token ids to read back in place of the sampled ones. */
    forcedTokens: [],
    /** After this many more reads, or waits for the queue, they hang until `resume`. */
    readsBeforePause: Infinity,
    waitsBeforePause: Infinity,
  };
  const [paused, resumed] = [Promise.withResolvers(), Promise.withResolvers()];
  globalThis.probe = Object.assign(probe, { paused: paused.promise, resume: resumed.resolve });

  const wrap = (type, method, after) => {
    const original = type.prototype[method];
    type.prototype[method] = function (...args) {
      const result = original.apply(this, args);
      return after(result, ...args) ?? result;
    };
  };
  const count = (type, method, name, amount = () => 1) =>
    wrap(type, method, (_, ...args) => {
      probe.counts[name] += amount(...args);
    });
  const pauseAfter = (name) => async (done) => {
    const pause = probe[name]-- <= 0;
    await done;
    if (!pause) return;
    paused.resolve();
    await resumed.promise;
  };

  count(GPUComputePassEncoder, "dispatchWorkgroups", "dispatches");
  count(GPUComputePassEncoder, "dispatchWorkgroupsIndirect", "dispatches");
  count(GPUDevice, "createBuffer", "buffers");
  count(GPUDevice, "createBindGroup", "bindGroups");
  count(GPUDevice, "createComputePipeline", "pipelines");
  count(GPUDevice, "createComputePipelineAsync", "pipelines");
  count(GPUQueue, "submit", "submits");
  count(GPUQueue, "writeBuffer", "writes");
  count(GPUQueue, "writeBuffer", "bytesWritten", (_buffer, _offset, data) => data.byteLength);
  wrap(GPUBuffer, "mapAsync", pauseAfter("readsBeforePause"));
  wrap(GPUQueue, "onSubmittedWorkDone", pauseAfter("waitsBeforePause"));
  wrap(GPUBuffer, "getMappedRange", (range) => {
    probe.counts.bytesRead += range.byteLength;
    if (probe.forcedTokens.length) return Int32Array.of(probe.forcedTokens.shift()).buffer;
  });
  wrap(GPUAdapter, "requestDevice", async (request) => {
    probe.device = await request;
    return probe.device;
  });
}
