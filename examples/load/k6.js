// TopK from k6, as plain unary gRPC calls, with every answer checked.
// Usage: k6 run -e TARGET=127.0.0.1:8500 --vus 64 --duration 10s examples/load/k6.js
import { check } from "k6";
import encoding from "k6/encoding";
import execution from "k6/execution";
import { Trend } from "k6/metrics";
import grpc from "k6/net/grpc";

export const options = {
  vus: 64,
  duration: "10s",
  thresholds: { checks: ["rate==1"] },
};

const K = 10;
const batchRows = new Trend("batch_rows");
const client = new grpc.Client();
client.load(["../../proto/batchloom_proto/v1"], "batchloom.proto");

// Each virtual user has rows of its own. k6 takes and gives bytes as base64.
const cases = [100, 1000, 1000, 5000].map((width) => {
  const row = Float32Array.from({ length: width }, Math.random);
  const input = { dtype: "FLOAT32", shape: [1, width], content: encoding.b64encode(row.buffer) };
  const largest = Float32Array.from(row.sort().reverse().subarray(0, K));
  return { request: { input, k: K }, expected: encoding.b64encode(largest.buffer) };
});

function connect() {
  try {
    client.connect(__ENV.TARGET ?? "127.0.0.1:8500", { plaintext: true, timeout: "5s" });
  } catch (error) {
    execution.test.abort(`cannot connect: ${error}`); // An exception alone would not fail the run.
  }
}

export default function () {
  if (__ITER === 0) connect();
  const { request, expected } = cases[__ITER % cases.length];
  const reply = client.invoke("batchloom.v1.Batchloom/TopK", request, { timeout: "5s" });
  if (!check(reply, { "is answered": ({ status }) => status === grpc.StatusOK })) return;
  check(reply.message, { "is right": ({ values }) => values.content === expected });
  batchRows.add(Number(reply.message.receipts[0].size));
}
