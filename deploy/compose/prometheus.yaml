global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

# Compose gives a service's name an address for each of its containers.
scrape_configs:
  - job_name: router
    dns_sd_configs: [{names: [router], type: A, port: 8000, refresh_interval: 10s}]
    relabel_configs: &role [{source_labels: [job], target_label: role}]
  - job_name: coordinator
    dns_sd_configs: [{names: [coordinator], type: A, port: 7100, refresh_interval: 10s}]
    relabel_configs: *role
  - job_name: worker
    dns_sd_configs: [{names: [worker], type: A, port: 7000, refresh_interval: 10s}]
    relabel_configs: *role
