// Runs a model in onnxruntime-web, as `node run.cjs JOB.json`. tests/web/__init__.py writes the job.
const fs = require("node:fs");
const ort = require("onnxruntime-web");

const ARRAYS = { float32: Float32Array, int64: BigInt64Array, bool: Uint8Array };

async function main({ model, inputs, folder, threads, seconds }) {
  ort.env.wasm.numThreads = threads;
  const session = await ort.InferenceSession.create(fs.readFileSync(model), { logSeverityLevel: 4 });
  const feed = {};
  for (const { name, type, shape, path } of inputs) {
    const bytes = new Uint8Array(fs.readFileSync(path));
    feed[name] = new ort.Tensor(type, new ARRAYS[type](bytes.buffer), shape);
  }
  const results = await session.run(feed);
  const outputs = session.outputNames.map((name, k) => {
    const path = `${folder}/output${k}`;
    fs.writeFileSync(path, results[name].data);
    return { type: results[name].type, shape: results[name].dims, path };
  });
  const times = [];
  for (const end = performance.now() + 1e3 * seconds; performance.now() < end; ) {
    const start = performance.now();
    await session.run(feed);
    times.push(1e3 * (performance.now() - start));
  }
  await session.release();
  console.log(JSON.stringify({ outputs, times, version: ort.env.versions.web }));
}

main(JSON.parse(fs.readFileSync(process.argv[2]))).catch((error) => {
  console.error(String(error));
  process.exit(1);
});
