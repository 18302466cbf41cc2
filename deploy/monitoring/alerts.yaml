# The thresholds suit interactive use. Set them from your own latency goals.
groups:
  - name: tokenloom
    rules:
      - alert: TokenloomDown
        expr: up{job="tokenloom"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: TokenloomMissing
        expr: absent(tokenloom_num_requests_running)
        for: 20m
        labels: {severity: critical}
        annotations:
          summary: No server is ready.

      - alert: TokenloomStalled
        expr: tokenloom_num_requests_running > 0 and increase(tokenloom_iteration_tokens_count[2m]) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} holds requests and completes no step."

      # Only the server's own faults: a client's bad request or early exit pages nobody.
      - alert: TokenloomFailing
        expr: |
          sum(rate(tokenloom_request_failure_total{reason=~"internal_error|generation_failed|unavailable|model_load_failed"}[5m]))
            > 0.01 * sum(rate(tokenloom_request_success_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than one request fails for every hundred that succeed.

      # A key that is past its own limits gets 429 too, and more replicas would not help it. The margin is for rounding.
      - alert: TokenloomRefusing
        expr: |
          sum(rate(tokenloom_request_failure_total{reason="overloaded"}[2m]))
            - (sum(rate(tokenloom_key_rate_limited_total[2m])) or vector(0)) > 0.001
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The queue is full and requests get 429. Add replicas.

      - alert: TokenloomQueueing
        expr: sum without (model_name) (tokenloom_num_requests_waiting) > sum without (model_name) (tokenloom_num_requests_running)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More requests wait than run on {{ $labels.instance }}. Add replicas."

      - alert: TokenloomSlowFirstToken
        expr: histogram_quantile(0.95, sum by (le) (rate(tokenloom_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits more than 5 s for its first token.

      - alert: TokenloomSlowStreams
        expr: histogram_quantile(0.95, sum by (le) (rate(tokenloom_inter_token_latency_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One gap in twenty between tokens is over 0.5 s. Lower --max-running or --step-tokens.

      - alert: TokenloomCacheFull
        expr: rate(tokenloom_num_preemptions_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps preempting requests. Raise --cache-tokens or lower --max-running."

      - alert: TokenloomSwapping
        expr: sum without (model_name) (rate(tokenloom_model_load_seconds_total[10m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} spends over a fifth of its time loading models. Give it more memory, or fewer models."
