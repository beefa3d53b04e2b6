// 64 Node callers of unary TopK on float32 [1, 1000]. Prints "ready", then a sample as JSON, as callers.py does.
// Usage: node callers.mjs HOST:PORT small SECONDS
import assert from "node:assert";
import { createRequire } from "node:module";
import path from "node:path";
import { promisify } from "node:util";

const require = createRequire(path.join(import.meta.dirname, ".work/node/package.json"));
const grpc = require("@grpc/grpc-js");
const protoLoader = require("@grpc/proto-loader");

const CALLERS = 64;
const K = 10;
const WARM_UP_MS = 2500; // V8 takes this long to compile the hot paths.
const [address, work, seconds] = process.argv.slice(2);
assert.equal(work, "small");

const protoFile = path.join(import.meta.dirname, "../proto/batchloom_proto/v1/batchloom.proto");
const { Batchloom } = grpc.loadPackageDefinition(protoLoader.loadSync(protoFile, { longs: Number })).batchloom.v1;
const client = new Batchloom(address, grpc.credentials.createInsecure());
const topK = promisify(client.topK.bind(client));

const start = performance.now() + WARM_UP_MS;
const end = start + seconds * 1000;
const latencies = [];
const batchIds = new Set();

async function caller() {
  const row = Float32Array.from({ length: 1000 }, Math.random);
  const request = { input: { dtype: "FLOAT32", shape: [1, row.length], content: Buffer.from(row.buffer) }, k: K };
  const expected = Buffer.from(row.toSorted().reverse().slice(0, K).buffer);
  for (let began = performance.now(); began < end; began = performance.now()) {
    const reply = await topK(request);
    const ended = performance.now();
    assert(expected.equals(reply.values.content), "an answer is wrong");
    if (start <= ended && ended < end) {
      latencies.push(ended - began);
      batchIds.add(reply.receipts[0].batchId);
    }
  }
}

setTimeout(() => console.log("ready"), WARM_UP_MS - 200);
await Promise.all(Array.from({ length: CALLERS }, caller));
client.close();
const sorted = Float64Array.from(latencies).sort();
const percentile = (share) => sorted[Math.floor(share * sorted.length)];
const rates = { per_second: sorted.length / seconds, batch_rows: sorted.length / batchIds.size };
console.log(JSON.stringify({ ...rates, p50_ms: percentile(0.5), p99_ms: percentile(0.99) }));
