// Run the cases in a folder under onnxruntime-web. See runtimes.py.
process.env.ORT_DISABLE_TELEMETRY ??= "1";
const fs = require("node:fs");
const path = require("node:path");
const ort = require("onnxruntime-web");

const ARRAYS = {
  bool: Uint8Array, float16: Uint16Array, float32: Float32Array, float64: Float64Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};

function readFeeds(folder) {
  const inputs = JSON.parse(fs.readFileSync(path.join(folder, "inputs.json")));
  return Object.fromEntries(inputs.map(([name, type, shape], number) => {
    const { buffer } = new Uint8Array(fs.readFileSync(path.join(folder, `input${number}`)));
    return [name, new ort.Tensor(type, new ARRAYS[type](buffer), shape)];
  }));
}

async function run(folder, format) {
  const results = path.join(folder, format);
  fs.mkdirSync(results);
  let session;
  try {
    const model = fs.readFileSync(path.join(folder, `model.${format}`));
    // Fusions would change the reference's rounding.
    const graphOptimizationLevel = format === "onnx" ? "disabled" : "all";
    session = await ort.InferenceSession.create(model, { graphOptimizationLevel, logSeverityLevel: 4 });
    const byName = await session.run(readFeeds(folder), { logSeverityLevel: 4 });
    const outputs = session.outputNames.map((name) => byName[name]);
    outputs.forEach(({ data }, number) => fs.writeFileSync(path.join(results, `output${number}`), data));
    fs.writeFileSync(path.join(results, "shapes.json"), JSON.stringify(outputs.map(({ dims }) => dims)));
  } catch (error) {
    fs.writeFileSync(path.join(results, "error"), String(error));
  } finally {
    await session?.release();
  }
}

async function main(cases) {
  ort.env.wasm.numThreads = 1;
  ort.env.logLevel = "fatal";
  for (const name of fs.readdirSync(cases)) {
    for (const format of ["onnx", "ort"]) await run(path.join(cases, name), format);
  }
}

module.exports = { readFeeds };
if (require.main === module) main(process.argv[2]);
