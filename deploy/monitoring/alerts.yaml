# Targets need the label `role`, context or generation. The chart replaces the job's name with its release's.
groups:
  - name: splitserve
    rules:
      - alert: SplitserveNoGenerationServer
        expr: absent(splitserve_kv_tokens_capacity{job="splitserve", role="generation"})
        for: 5m
        labels: {severity: critical}
        annotations: {summary: No generation server can be scraped.}
      - alert: SplitserveCallsFail
        expr: |
          sum by (namespace, job) (rate(splitserve_requests_total{job="splitserve", method="Generate", status=~"UNAVAILABLE|INTERNAL|UNKNOWN"}[5m]))
            / sum by (namespace, job) (rate(splitserve_requests_total{job="splitserve", method="Generate"}[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations: {summary: Over 1% of Generate calls fail through no fault of the client.}
      - alert: SplitserveOverloaded
        expr: |
          sum by (namespace, job, role) (rate(splitserve_requests_total{job="splitserve", status="RESOURCE_EXHAUSTED"}[5m]))
            / sum by (namespace, job, role) (rate(splitserve_requests_total{job="splitserve"}[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The servers of this role refuse over 1% of calls. Add servers, or raise --max-requests."}
      - alert: SplitserveNoContextServer
        expr: splitserve_context_servers{job="splitserve", role="generation", state="ready"} == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: This generation server reaches no context server.}
      # A rollout of another model mixes the two for a while.
      - alert: SplitserveModelsDiffer
        expr: max by (namespace, job) (splitserve_context_servers{job="splitserve", role="generation", state="mismatch"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: A context server is not used because its model differs. Give all servers the same --revision.}
      - alert: SplitserveLocalPrefill
        expr: |
          sum by (namespace, job) (rate(splitserve_local_prefill_fallbacks_total{job="splitserve", role="generation"}[5m]))
            / sum by (namespace, job) (rate(splitserve_requests_total{job="splitserve", method="Generate"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Generation servers run over 5% of prompts themselves, which slows their streams."}
      # Both limits are bounds of buckets; between two, a quantile is a guess.
      - alert: SplitserveSlowFirstToken
        expr: |
          histogram_quantile(0.9, sum by (namespace, job, le) (
            rate(splitserve_time_to_first_token_seconds_bucket{job="splitserve", role="generation"}[5m]))) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Over 10% of first tokens take more than 2.5 s.}
      - alert: SplitserveSlowStreams
        expr: |
          histogram_quantile(0.9, sum by (namespace, job, le) (
            rate(splitserve_inter_token_seconds_bucket{job="splitserve", role="generation"}[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Over 10% of the gaps between tokens are longer than 100 ms.}
      - alert: SplitserveKvPoolTooSmall
        expr: sum by (namespace, job, role) (rate(splitserve_preemptions_total{job="splitserve"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Sequences keep losing their pages. Add servers or KV memory, or lower --max-batch-size."}
