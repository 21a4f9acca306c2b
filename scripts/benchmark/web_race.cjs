// Run two files in turns under onnxruntime-web. See web_race in session.py.
process.env.ORT_DISABLE_TELEMETRY ??= "1";
const fs = require("node:fs");
const ort = require("onnxruntime-web");
const { readFeeds } = require("../check/runtimes_web.cjs");

function cpuSeconds() {
  const { user, system } = process.cpuUsage();
  return (user + system) / 1e6;
}

async function main(ours, theirs, seconds, rounds) {
  ort.env.wasm.numThreads = 1;
  const feeds = readFeeds(".");
  const pairs = [];
  for (let round = 0; round < rounds; round++) {
    const sessions = [];
    for (const file of [ours, theirs]) {
      sessions.push(await ort.InferenceSession.create(fs.readFileSync(file), { logSeverityLevel: 4 }));
      await sessions.at(-1).run(feeds);
    }
    for (const end = cpuSeconds() + seconds / rounds; cpuSeconds() < end; ) {
      const spent = [];
      for (const at of pairs.length % 2 ? [1, 0] : [0, 1]) {
        const start = cpuSeconds();
        await sessions[at].run(feeds);
        spent[at] = cpuSeconds() - start;
      }
      pairs.push([spent[1], spent[0] / spent[1]]);
    }
    await Promise.all(sessions.map((session) => session.release()));
  }
  console.log(JSON.stringify(pairs));
}

main(...process.argv.slice(2));
