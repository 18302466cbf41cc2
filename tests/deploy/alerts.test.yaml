# For `promtool test rules`. Each alert fires in one case, and stays quiet in a case close to it.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - name: a server that stays away is down, and one that restarts is not
    interval: 1m
    input_series:
      - {series: 'up{job="tokenloom", instance="a"}', values: 1 0x10}
      - {series: 'up{job="tokenloom", instance="b"}', values: 1 1 1 1 0 0 1x5}
    alert_rule_test:
      - alertname: TokenloomDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: tokenloom, instance: a}
            exp_annotations: {summary: a does not answer scrapes.}

  - name: a model gets twenty minutes to load
    interval: 1m
    input_series:
      - {series: 'tokenloom_num_requests_running{instance="a"}', values: _x25 0x5}
    alert_rule_test:
      - {alertname: TokenloomMissing, eval_time: 19m}
      - alertname: TokenloomMissing
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No server is ready.}
      - {alertname: TokenloomMissing, eval_time: 27m}

  - name: a stalled server differs from a busy one and from an idle one
    interval: 1m
    input_series:
      - {series: 'tokenloom_num_requests_running{instance="stalled"}', values: 3x10}
      - {series: 'tokenloom_iteration_tokens_count{instance="stalled"}', values: 50x10}
      - {series: 'tokenloom_num_requests_running{instance="busy"}', values: 3x10}
      - {series: 'tokenloom_iteration_tokens_count{instance="busy"}', values: 0+50x10}
      - {series: 'tokenloom_num_requests_running{instance="idle"}', values: 0x10}
      - {series: 'tokenloom_iteration_tokens_count{instance="idle"}', values: 50x10}
    alert_rule_test:
      - alertname: TokenloomStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: stalled}
            exp_annotations: {summary: stalled holds requests and completes no step.}

  - name: the server's faults count, and its clients' do not
    interval: 1m
    input_series:
      - {series: 'tokenloom_request_success_total{finished_reason="stop"}', values: 0+1000x40}
      - {series: 'tokenloom_request_failure_total{reason="invalid_request"}', values: 0+500x40}
      - {series: 'tokenloom_request_failure_total{reason="aborted"}', values: 0+500x40}
      - {series: 'tokenloom_request_failure_total{reason="internal_error"}', values: 0+5x20 120+20x19}
    alert_rule_test:
      - {alertname: TokenloomFailing, eval_time: 20m}
      - {alertname: TokenloomRefusing, eval_time: 20m}
      - alertname: TokenloomFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: More than one request fails for every hundred that succeed.}

  - name: lasting refusals count, and one burst does not
    interval: 1m
    input_series:
      - {series: 'tokenloom_request_failure_total{reason="overloaded"}', values: 0 0 90x12 100+10x10}
    alert_rule_test:
      - {alertname: TokenloomRefusing, eval_time: 8m}
      - alertname: TokenloomRefusing
        eval_time: 24m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: The queue is full and requests get 429. Add replicas.}

  - name: refusals for a key's own limits do not count
    interval: 1m
    input_series:
      - {series: 'tokenloom_request_failure_total{reason="overloaded"}', values: 0+10x20}
      - {series: 'tokenloom_key_rate_limited_total{key="flag:1"}', values: 0+7x20}
      - {series: 'tokenloom_key_rate_limited_total{key="flag:2"}', values: 0+3x20}
    alert_rule_test:
      - {alertname: TokenloomRefusing, eval_time: 15m}

  - name: a queue is long when it exceeds the batch
    interval: 1m
    input_series:
      - {series: 'tokenloom_num_requests_running{instance="a"}', values: 16x15}
      - {series: 'tokenloom_num_requests_waiting{instance="a"}', values: 17x15}
      - {series: 'tokenloom_num_requests_running{instance="b"}', values: 256x15}
      - {series: 'tokenloom_num_requests_waiting{instance="b"}', values: 17x15}
    alert_rule_test:
      - alertname: TokenloomQueueing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: More requests wait than run on a. Add replicas.}

  - name: latency is judged at the 95th percentile, as the slow share goes from 4% to 10%
    interval: 1m
    input_series:
      - {series: 'tokenloom_time_to_first_token_seconds_bucket{le="5.0"}', values: 0+96x20 2010+90x19}
      - {series: 'tokenloom_time_to_first_token_seconds_bucket{le="10.0"}', values: 0+100x40}
      - {series: 'tokenloom_time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+100x40}
      - {series: 'tokenloom_inter_token_latency_seconds_bucket{le="0.5"}', values: 0+96x20 2010+90x19}
      - {series: 'tokenloom_inter_token_latency_seconds_bucket{le="1.0"}', values: 0+100x40}
      - {series: 'tokenloom_inter_token_latency_seconds_bucket{le="+Inf"}', values: 0+100x40}
    alert_rule_test:
      - {alertname: TokenloomSlowFirstToken, eval_time: 20m}
      - {alertname: TokenloomSlowStreams, eval_time: 20m}
      - alertname: TokenloomSlowFirstToken
        eval_time: 38m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: One request in twenty waits more than 5 s for its first token.}
      - alertname: TokenloomSlowStreams
        eval_time: 38m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: One gap in twenty between tokens is over 0.5 s. Lower --max-running or --step-tokens.

  - name: lasting preemption counts, and one burst does not
    interval: 1m
    input_series:
      - {series: 'tokenloom_num_preemptions_total{instance="a"}', values: 0+2x20}
      - {series: 'tokenloom_num_preemptions_total{instance="b"}', values: 0 40x19}
    alert_rule_test:
      - alertname: TokenloomCacheFull
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a keeps preempting requests. Raise --cache-tokens or lower --max-running.}

  - name: the loads of all models count together, and a rare one does not
    interval: 1m
    input_series:
      - {series: 'tokenloom_model_load_seconds_total{instance="small", model_name="a"}', values: 0+8x30}
      - {series: 'tokenloom_model_load_seconds_total{instance="small", model_name="b"}', values: 0+8x30}
      - {series: 'tokenloom_model_load_seconds_total{instance="large", model_name="a"}', values: 0+8x30}
    alert_rule_test:
      - alertname: TokenloomSwapping
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, instance: small}
            exp_annotations: {summary: "small spends over a fifth of its time loading models. Give it more memory, or fewer models."}
