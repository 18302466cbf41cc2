global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: tokenloom
    static_configs:
      - targets: ["tokenloom:8000"]
    # Found by name, so that they count as down only if they were started.
    dns_sd_configs:
      - {names: [embeddings, reranker], type: A, port: 8000}
