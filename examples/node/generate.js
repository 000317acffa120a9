// Streams an answer with nothing from this project but protos/, and resumes it if the stream breaks.
//   npm install --prefix examples/node
//   node examples/node/generate.js "Name three rivers." [HOST:PORT...]
import { setTimeout } from "node:timers/promises";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

const ATTEMPTS = 5;
const BROKEN = [grpc.status.UNAVAILABLE, grpc.status.CANCELLED];

const includeDirs = [`${import.meta.dirname}/../../protos`];
// A seed has 64 bits, which a number cannot hold.
const contract = loader.loadSync("splitserve/v1/service.proto", { includeDirs, keepCase: true, longs: String });
const { GenerationService } = grpc.loadPackageDefinition(contract).splitserve.v1;

async function* generate(request, targets) {
  for (let attempt = 1; ; attempt++) {
    const target = targets[(attempt - 1) % targets.length];
    const server = new GenerationService(target, grpc.credentials.createInsecure(), { "grpc.keepalive_time_ms": 5000 });
    try {
      for await (const result of server.Generate(request)) {
        const [{ output_token_ids = [], text = "" }] = result.beams;
        request.sampling_config.seed ??= result.seed;
        request.model_digest ??= result.model_digest;
        request.template_time ??= result.template_time;
        (request.resume_token_ids ??= []).push(...output_token_ids);
        yield text;
        if (result.is_final) return;
      }
    } catch (error) {
      if (!BROKEN.includes(error.code) || attempt === ATTEMPTS) throw error;
      await setTimeout(200 * attempt);
    } finally {
      server.close();
    }
  }
}

const [question = "Name three rivers.", ...targets] = process.argv.slice(2);
const request = {
  messages: [{ role: "user", content: question }],
  max_tokens: 60,
  streaming: true,
  sampling_config: { temperature: 0 },
};
try {
  for await (const text of generate(request, targets.length ? targets : ["127.0.0.1:50051"])) process.stdout.write(text);
  console.log();
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
