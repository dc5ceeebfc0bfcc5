# For `promtool test rules`. Each alert fires for the sidecar "ill", and none for "well".
rule_files: [../../deploy/helm/kvside/files/prometheus-alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="j", instance="ill"}', values: 1x9 0x20}
      - {series: 'up{job="j", instance="well"}', values: 1x30}
      - {series: 'up{job="j", instance="no sidecar"}', values: 0x30}
      - {series: 'up{job="j", instance="never started", container="kvside"}', values: 0x30}
      - {series: 'kvside_info{job="j", instance="ill", transport="rdma"}', values: 1x30}
      - {series: 'kvside_info{job="j", instance="well", transport="tcp"}', values: 1x30}
      - {series: 'kvside_uptime_seconds{job="j", instance="ill"}', values: 0+60x5 0+60x5 0+60x5 0+60x12}
      - {series: 'kvside_uptime_seconds{job="j", instance="well"}', values: 0+60x5 0+60x24}
      - {series: 'kvside_no_room_total{job="j", instance="ill"}', values: 0+1x30}
      - {series: 'kvside_no_room_total{job="j", instance="well"}', values: 0x27 9x2}
      - {series: 'kvside_capacity_bytes{job="j", instance="ill"}', values: 100x30}
      - {series: 'kvside_capacity_bytes{job="j", instance="well"}', values: 100x30}
      - {series: 'kvside_held_bytes{job="j", instance="ill"}', values: 95x30}
      - {series: 'kvside_held_bytes{job="j", instance="well"}', values: 50x27 95x2}
      - {series: 'kvside_request_duration_seconds_bucket{job="j", instance="ill", verb="lock", le="0.008"}', values: 0+90x30}
      - {series: 'kvside_request_duration_seconds_bucket{job="j", instance="ill", verb="lock", le="0.064"}', values: 0+100x30}
      - {series: 'kvside_request_duration_seconds_bucket{job="j", instance="ill", verb="lock", le="+Inf"}', values: 0+100x30}
      - {series: 'kvside_request_duration_seconds_bucket{job="j", instance="well", verb="lock", le="0.008"}', values: 0+100x30}
      - {series: 'kvside_request_duration_seconds_bucket{job="j", instance="well", verb="lock", le="+Inf"}', values: 0+100x30}
      - {series: 'kvside_peer_up{job="j", instance="ill", peer="p"}', values: 0x30}
      - {series: 'kvside_peer_up{job="j", instance="well", peer="p"}', values: 1x27 0x2}
      - {series: 'kvside_peer_pulled_bytes_total{job="j", instance="ill", peer="p", transport="tcp"}', values: 0+9x30}
      - {series: 'kvside_peer_pulled_bytes_total{job="j", instance="well", peer="p", transport="tcp"}', values: 0+9x30}
      - {series: 'kvside_corrupt_pulls_total{job="j", instance="ill"}', values: 0x25 1x4}
      - {series: 'kvside_corrupt_pulls_total{job="j", instance="well"}', values: 0 1x29}
      - {series: 'kvside_corrupt_objects_total{job="j", instance="ill"}', values: 0x25 1x4}
      - {series: 'kvside_corrupt_objects_total{job="j", instance="well"}', values: 0 1x29}
      - {series: 'kvside_disk_errors_total{job="j", instance="ill"}', values: 0x25 1x4}
      - {series: 'kvside_disk_errors_total{job="j", instance="well"}', values: 0x30}
      - {series: 'kvside_disk_damaged_total{job="j", instance="ill"}', values: 0x30}
      - {series: 'kvside_disk_damaged_total{job="j", instance="well"}', values: 0 1x29}
      - {series: 'kvside_object_store_errors_total{job="j", instance="ill"}', values: 0+1x30}
      - {series: 'kvside_object_store_errors_total{job="j", instance="well"}', values: 0x27 1x2}
      - {series: 'kvside_object_store_damaged_total{job="j", instance="ill"}', values: 0x30}
      - {series: 'kvside_object_store_damaged_total{job="j", instance="well"}', values: 0x30}
      - {series: 'kvside_queue_oldest_seconds{job="j", instance="ill", queue="q"}', values: 0+60x30}
      - {series: 'kvside_queue_oldest_seconds{job="j", instance="well", queue="q"}', values: 2x30}
      - {series: 'kvside_queue_outcomes_total{job="j", instance="ill", queue="q", outcome="expired"}', values: 0+1x30}
      - {series: 'kvside_queue_outcomes_total{job="j", instance="well", queue="q", outcome="acknowledged"}', values: 0+1x30}
      - {series: 'kvside_directory_up{job="j", instance="ill"}', values: 0x30}
      - {series: 'kvside_directory_up{job="j", instance="well"}', values: 1x27 0x2}
      - {series: 'kvside_draining{job="j", instance="ill"}', values: 1x30}
      - {series: 'kvside_draining{job="j", instance="well"}', values: 0x27 1x2}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="KvsideDown", instance="ill"}', value: 1}
          - {labels: '{alertname="KvsideDown", instance="never started"}', value: 1}
          - {labels: '{alertname="KvsideRestarting", instance="ill"}', value: 1}
          - {labels: '{alertname="KvsideNoRoom", instance="ill"}', value: 1}
          - {labels: '{alertname="KvsideArenaHeld", instance="ill"}', value: 1}
          - {labels: '{alertname="KvsideSlowRequests", instance="ill"}', value: 1}
          - {labels: '{alertname="KvsidePeerDown", instance="ill"}', value: 1}
          - {labels: '{alertname="KvsideFellBackToTcp", instance="ill"}', value: 1}
          - {labels: '{alertname="KvsideCorruptPulls", instance="ill"}', value: 1}
          - {labels: '{alertname="KvsideCorruptObjects", instance="ill"}', value: 1}
          - {labels: '{alertname="KvsideDiskFails", instance="ill"}', value: 1}
          - {labels: '{alertname="KvsideObjectStoreFails", instance="ill"}', value: 1}
          - {labels: '{alertname="KvsideQueueStalled", instance="ill"}', value: 1}
          - {labels: '{alertname="KvsideTicketsLost", instance="ill"}', value: 1}
          - {labels: '{alertname="KvsideDirectoryAway", instance="ill"}', value: 1}
          - {labels: '{alertname="KvsideLeftDrained", instance="ill"}', value: 1}
