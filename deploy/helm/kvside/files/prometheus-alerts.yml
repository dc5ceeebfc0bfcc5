# Alerts for kvsided --http. Name this file under rule_files; docs/monitoring.md lists the metrics.
groups:
  - name: kvside
    rules:
      - alert: KvsideDown
        # A scrape also fails while the request loop is stuck. The second half picks out sidecars, whatever their job's name:
        # those that have answered before, and under Kubernetes also those that have never started.
        expr: up == 0 and on (job, instance) (present_over_time(kvside_info[1d]) or up{container="kvside"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The sidecar {{ $labels.instance }} does not answer, so its engines run uncached.
          description: Read its log, and run kvctl doctor beside it.

      - alert: KvsideRestarting
        expr: resets(kvside_uptime_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: The sidecar {{ $labels.instance }} keeps restarting.
          description: kvctl doctor compares its memory limit with the arena.

      - alert: KvsideNoRoom
        expr: rate(kvside_no_room_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Stores on {{ $labels.instance }} find no room.
          description: What is held cannot be evicted. kvctl top shows the holders.

      - alert: KvsideArenaHeld
        expr: kvside_held_bytes / kvside_capacity_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Nine tenths of the arena on {{ $labels.instance }} cannot be evicted.
          description: A client may have stalled with its leases. kvctl leases shows their ages.

      - alert: KvsideSlowRequests
        expr: >-
          histogram_quantile(0.99, sum without (verb)
            (rate(kvside_request_duration_seconds_bucket{verb=~"lock|reserve|commit"}[5m]))) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in a hundred takes over 10 ms on {{ $labels.instance }}.
          description: The sidecar may be short of CPU, or swapped out.

      - alert: KvsidePeerDown
        expr: kvside_peer_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The sidecar {{ $labels.instance }} cannot use its peer {{ $labels.peer }}.
          description: kvctl doctor tries the link, and says why.

      - alert: KvsideDirectoryAway
        expr: kvside_directory_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The sidecar {{ $labels.instance }} does not reach its directory.
          description: kvctl doctor says why.

      - alert: KvsideLeftDrained
        expr: kvside_draining == 1
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: The sidecar {{ $labels.instance }} was drained, and has neither stopped nor resumed.
          description: kvctl resume lets it take work again.

      - alert: KvsideFellBackToTcp
        expr: rate(kvside_peer_pulled_bytes_total{transport="tcp"}[5m]) > 0 and on (job, instance) kvside_info{transport="rdma"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The sidecar {{ $labels.instance }} has RDMA, but pulls from {{ $labels.peer }} over TCP.
          description: Run kvctl doctor on both nodes.

      - alert: KvsideCorruptPulls
        expr: increase(kvside_corrupt_pulls_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Bytes that {{ $labels.instance }} pulled failed their checksum.
          description: Its log names the peer. If that peer counts no corrupt objects, suspect the network.

      - alert: KvsideCorruptObjects
        expr: increase(kvside_corrupt_objects_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Objects in the arena of {{ $labels.instance }} failed their checksum, and were dropped.
          description: A client writes outside its reservation, or the memory is faulty. Run kvctl verify there.

      - alert: KvsideDiskFails
        expr: increase(kvside_disk_errors_total[15m]) + increase(kvside_disk_damaged_total[15m]) > 0 or kvside_disk_drives_lost > 0
        labels: {severity: warning}
        annotations:
          summary: The disk tier of {{ $labels.instance }} is full or damaged, or has lost a drive, which costs hits.
          description: Its log names the error.

      - alert: KvsideObjectStoreFails
        expr: increase(kvside_object_store_errors_total[5m]) + increase(kvside_object_store_damaged_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The object store of {{ $labels.instance }} is away, full or damaged, which costs hits.
          description: kvctl doctor says why.

      - alert: KvsideQueueStalled
        expr: kvside_queue_oldest_seconds > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Tickets lie in the queue {{ $labels.queue }} on {{ $labels.instance }}, and hold their objects.
          description: kvctl queue ls shows its consumers, and kvctl route ls its destinations.

      - alert: KvsideTicketsLost
        expr: increase(kvside_queue_outcomes_total{outcome=~"expired|exception"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Tickets of the queue {{ $labels.queue }} on {{ $labels.instance }} ended as {{ $labels.outcome }}.
          description: Its consumers are too slow, or fail on them.
