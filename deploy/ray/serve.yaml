# serve run deploy/ray/serve.yaml
# Every node needs tokenloom[ray]. Keep keys out of this file: set TOKENLOOM_API_KEY_FILE, or the nodes' environment.
proxy_location: EveryNode
http_options:
  host: 127.0.0.1 # 0.0.0.0 for clients on other machines; set a key first
  port: 8000

applications:
  - name: tokenloom
    import_path: tokenloom.server.ray:app
    route_prefix: /
    runtime_env:
      # Any flag of `tokenloom serve`.
      env_vars:
        TOKENLOOM_MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
        TOKENLOOM_MAX_RUNNING: "16"
        TOKENLOOM_MAX_WAITING: "128"
        # By default each replica would size its cache as if it had the node to itself.
        TOKENLOOM_CACHE_TOKENS: "65536"

    deployments:
      - name: Replica
        ray_actor_options:
          num_cpus: 2 # also the number of threads. On GPUs, add num_gpus: 1
        # Keep this well above MAX_RUNNING + MAX_WAITING: a replica that Ray holds to be full cannot be scraped.
        max_ongoing_requests: 1024
        max_queued_requests: 1024 # in one gateway, while no replica is up; any more get 429
        autoscaling_config:
          min_replicas: 2
          max_replicas: 8
          target_ongoing_requests: 12 # three quarters of TOKENLOOM_MAX_RUNNING
          upscale_delay_s: 30
          downscale_delay_s: 600
        health_check_period_s: 2
        graceful_shutdown_timeout_s: 60
        request_router_config:
          # Its public name, in ray.serve.llm, imports packages that only ray[llm] brings.
          request_router_class: ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router.PrefixCacheAffinityRouter
          request_router_kwargs:
            # A replica that leads another by more requests than this no longer gets its prefixes.
            imbalanced_threshold: 8
            # By default the router keeps every prompt for ever.
            do_eviction: true
            eviction_threshold_chars: 400000
            eviction_target_chars: 360000
        logging_config: &quiet
          enable_access_log: false # the app writes its own

      - name: Gateway
        num_replicas: 2
        graceful_shutdown_timeout_s: 60
        logging_config: *quiet
