#!/usr/bin/env bash
# One call, and then the same in two, with no files but the servers' reflection. It needs grpcurl and jq.
#   examples/grpcurl.sh [GENERATION_SERVER [CONTEXT_SERVER]]
set -euo pipefail
generation=${1:-127.0.0.1:50051} context=${2:-127.0.0.1:50052}
request='{"prompt": "Once upon a time", "max_tokens": 12, "sampling_config": {"temperature": 0}}'

grpcurl -plaintext -d "$request" "$generation" splitserve.v1.GenerationService/Generate | jq .beams[0].text

grpcurl -plaintext -d "$request" "$context" splitserve.v1.ContextService/Prefill |
    jq --argjson request "$request" \
        '$request + {contextPhaseParams: (.contextPhaseParams // error("Prefill returned no contextPhaseParams"))}' |
    grpcurl -plaintext -d @ "$generation" splitserve.v1.GenerationService/Generate | jq .beams[0].text
