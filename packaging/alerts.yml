# Prometheus alerting rules for one Abreast cluster, whose nodes are scraped as the job `abreast`.
# Every node reports the cluster-wide metrics, so the rules take the max() of those metrics.
groups:
  - name: abreast
    rules:
      - alert: AbreastPartitionsOffline
        expr: max(abreast_offline_partitions) > 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} partitions have no leader. `abreast cluster status` says which nodes are missing."
      - alert: AbreastPartitionsBelowMinimum
        expr: max(abreast_under_min_isr_partitions) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} partitions are below min.insync.replicas, and refuse acks=all."
      - alert: AbreastNoController
        # A node that has not reached a controller since it started knows no users, and so cannot be scraped.
        # absent() covers that case.
        expr: max(abreast_controller_known) == 0 or absent(abreast_controller_known)
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: No controller is active, so no failed leader is replaced. A majority of the voters must run.
      - alert: AbreastPossibleLoss
        expr: max(abreast_possible_losses_total) > min(min_over_time(abreast_possible_losses_total[1h]))
        labels: { severity: critical }
        annotations:
          summary: A partition may have lost committed records. `abreast events` says where.
      - alert: AbreastDiskFull
        expr: abreast_disk_full == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} refuses writes, because its disk is full. Free space, or lower the retention."
      - alert: AbreastNodeDown
        expr: up{job="abreast"} == 0 or abreast_ready == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not serve."
      - alert: AbreastPartitionsUnderReplicated
        expr: max(abreast_under_replicated_partitions) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} partitions are short of a replica."
      - alert: AbreastVoterMissing
        expr: max(abreast_voters - abreast_live_voters) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A controller voter is not voting.
      - alert: AbreastReplicasFlapping
        expr: max(sum by (instance) (changes(abreast_isr_shrinks_total{reason=~"stalled|lagged|silent"}[30m]))) > 5
        labels: { severity: warning }
        annotations:
          summary: Followers keep being evicted. `abreast events` names the node; look at its disk and network.
      - alert: AbreastReplicaDamaged
        expr: max(increase(abreast_damaged_replicas_total[1h])) > 0
        labels: { severity: warning }
        annotations:
          summary: A replica has found damage on its disk. `abreast events` names the node.
      - alert: AbreastDiskFilling
        expr: abreast_disk_free_bytes / abreast_disk_size_bytes < 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has under a tenth of its disk free."
      - alert: AbreastProduceSlow
        expr: histogram_quantile(0.99, rate(abreast_produce_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The p99 of writes on {{ $labels.instance }} is over half a second. The dashboard shows which stage."
      - alert: AbreastGroupFallingBehind
        expr: >
          max by (group, topic) (abreast_group_lag_records) > 100000
          and max by (group, topic) (deriv(abreast_group_lag_records[15m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Group {{ $labels.group }} keeps falling behind on {{ $labels.topic }}."
      - alert: AbreastGroupMissedRecords
        expr: max by (group, topic) (delta(abreast_group_expired_records[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Records of {{ $labels.topic }} were deleted before group {{ $labels.group }} read them."
      - alert: AbreastGroupLagUnknown
        # Only NaN differs from itself.
        expr: abreast_group_lag_records != abreast_group_lag_records or abreast_silent_coordinators > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The lag of some groups is unknown, because a leader or a coordinator does not answer.
      - alert: AbreastTransactionOpenTooLong
        # A coordinator aborts a transaction after transaction.max.timeout.ms at the latest, which is 15 minutes.
        expr: abreast_oldest_open_transaction_seconds > 300
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: A transaction has held back read_committed consumers for five minutes. The dashboard shows which.
      - alert: AbreastMirrorNeedsAttention
        expr: abreast_mirror_problems > 0 or abreast_mirror_lag_records != abreast_mirror_lag_records
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The mirror has a problem, or does not know its lag. `abreast mirror status` says why.
      - alert: AbreastCertificateExpiring
        expr: abreast_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The certificate of {{ $labels.instance }} expires within 30 days. Run `abreast certs renew`."
      - alert: AbreastLoginsFailing
        expr: rate(abreast_failed_logins_total[5m]) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Logins keep failing at {{ $labels.instance }}. Its log has the addresses."
