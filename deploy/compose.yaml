name: splitserve

x-server: &server
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    target: cpu
    args: [TORCH_INDEX]
  environment:
    SPLITSERVE_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    SPLITSERVE_HEALTH_PORT: 50053
    # Without a value, a variable is passed on only if the caller has set it.
    SPLITSERVE_TOKEN:
    SPLITSERVE_THREADS:
    HF_TOKEN:
  volumes: ["cache:/cache"]
  tmpfs: [/tmp]
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  # The default --drain-seconds, and five more.
  stop_grace_period: 30s
  healthcheck:
    test:
      - CMD
      - python3
      - -c
      - |
        import grpc, os
        from grpc_health.v1 import health_pb2 as health, health_pb2_grpc as stubs
        channel = grpc.insecure_channel("127.0.0.1:" + os.environ["SPLITSERVE_HEALTH_PORT"])
        reply = stubs.HealthStub(channel).Check(health.HealthCheckRequest(), timeout=5)
        raise SystemExit(reply.status != reply.SERVING)
    interval: 10s
    start_period: 30m

services:
  context:
    <<: *server
    command: [context]
    ports: ["127.0.0.1:8001:8001"]
  generation:
    <<: *server
    command: [generation, "--context=context:50052"]
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8000:8000"]
    # So that it is stopped first: the calls that it drains may still need the context server.
    depends_on: [context]

volumes:
  cache:
