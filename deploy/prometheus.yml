# A whole Prometheus configuration for one host: prometheus --config.file=deploy/prometheus.yml
# For other hosts, start their watchdogs with `--listen 0.0.0.0:9787` and list them here.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

# prometheus-alertmanager --config.file=deploy/alertmanager.yml
alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: hangsafe
    honor_labels: true  # `pod`, `namespace` and `container` are the watched job's, not the watchdog's
    static_configs:
      - targets: ["127.0.0.1:9787"]
