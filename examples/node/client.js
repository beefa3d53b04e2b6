// TopK from Node, unary and streamed, with nothing of batchloom's but its .proto file.
// Usage: npm install && node client.js [HOST:PORT]
import path from "node:path";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const protoFile = path.join(import.meta.dirname, "../../proto/batchloom_proto/v1/batchloom.proto");
const definition = protoLoader.loadSync(protoFile, { longs: String, enums: String, defaults: true });
const { Batchloom } = grpc.loadPackageDefinition(definition).batchloom.v1;
const client = new Batchloom(process.argv[2] ?? "127.0.0.1:8500", grpc.credentials.createInsecure());
const inTenSeconds = () => ({ deadline: Date.now() + 10_000 });

// One request's shape, with the elements of one request for each row.
function tensor(rows) {
  const content = Buffer.from(Float32Array.from(rows.flat()).buffer);
  return { dtype: "FLOAT32", shape: [1, rows[0].length], content };
}

// The elements of request number `position`. They are copied, since a typed array needs aligned memory.
function elements(Type, { shape, content }, position) {
  const size = shape.reduce((product, extent) => product * Number(extent), Type.BYTES_PER_ELEMENT);
  return new Type(Uint8Array.from(content.subarray(position * size, (position + 1) * size)).buffer);
}

function describe({ values, indices }, receipts, position = 0) {
  const answer = `values ${elements(Float32Array, values, position)} indices ${elements(Int32Array, indices, position)}`;
  return `${answer}, in a batch of ${receipts[0].size}`;
}

async function unary(row) {
  const reply = await promisify(client.topK.bind(client))({ input: tensor([row]), k: 2 }, inTenSeconds());
  console.log(`unary: ${describe(reply, reply.receipts)}`);
}

async function streamed(rows) {
  const stream = client.stream(inTenSeconds());
  stream.write({
    calls: [
      { tags: [1, 2, 3], topK: { input: tensor(rows), k: 2 } },
      { tags: [4], topK: { input: tensor([rows[0]]), k: 5 } }, // Too large a k, which fails alone.
    ],
  });
  stream.end();

  const answers = new Map(); // Replies come in any order.
  for await (const message of stream) {
    for (const { tags, error, outputs, receipts } of message.replies) {
      tags.forEach((tag, position) => {
        answers.set(tag, error ? `${grpc.status[error.code]}: ${error.message}` : describe(outputs, receipts, position));
      });
    }
  }
  for (const tag of [...answers.keys()].sort()) console.log(`streamed ${tag}: ${answers.get(tag)}`);
}

const rows = [
  [1, 9, 3, 5],
  [8, 2, 7, 4],
  [0, 1, 6, 6],
];
try {
  await unary(rows[0]);
  await streamed(rows);
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  client.close();
}
