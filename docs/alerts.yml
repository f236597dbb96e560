# Example Prometheus rules. docs/operations.md lists the metrics.
groups:
  - name: caseledger
    rules:
      - alert: ReplicaForked
        expr: caseledger_forked_cases > 0
        labels:
          severity: critical
        annotations:
          summary: "The manager has signed two histories of a case. See `caseledger node status`."
      - alert: ReplicaStuck
        expr: caseledger_stuck_cases > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "A case's next entry breaks its rules. See `caseledger node status`."
      - alert: ReplicaLagging
        expr: caseledger_lag_entries > 1000
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A replica is far behind. At a manager, its page shows which."
      - alert: ReplicaUnlinked
        expr: caseledger_links == 0 and caseledger_held_bytes >= 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A replica has no link to its manager."
      - alert: DiskFailed
        expr: caseledger_disk_failed == 1
        labels:
          severity: critical
        annotations:
          summary: "The node's disk takes no writes."
      - alert: LogDamaged
        expr: caseledger_damaged_cases > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Entries are damaged or lost, and no peer has given them back."
      - alert: ManagerRecovering
        expr: caseledger_recovering == 1
        labels:
          severity: critical
        annotations:
          summary: "The manager waits for its operator. See `caseledger recovery status`."
      - alert: ManagerWaiting
        expr: caseledger_waiting == 1 or caseledger_overdue_embargoes > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The manager waits for replicas that are down. See `caseledger recovery status`."
      - alert: ClockInDoubt
        expr: caseledger_clock_in_doubt == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The node's clock is over 5 minutes from what its peers or its own past say."
      - alert: ReplicaTroubled
        # Some cases stay troubled for good, so this looks at the rise.
        expr: delta(caseledger_troubled_cases[1h]) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "A case has become disputed or split, or has otherwise stopped following. See `caseledger node status`."
      - alert: LinkKeepsEnding
        expr: increase(caseledger_link_drops_total[10m]) >= 3
        labels:
          severity: warning
        annotations:
          summary: "The replica's link keeps ending. `caseledger node status` has the cause."
      - alert: NodeNotReady
        expr: caseledger_ready == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The node is not ready for calls. See its log, and `caseledger node status`."
      - alert: CertificateExpiring
        expr: (caseledger_certificate_expiry_timestamp_seconds > 0) - time() < 7 * 86400
        labels:
          severity: warning
        annotations:
          summary: "The node's certificate expires within a week."
      - alert: NodeNotScraped
        expr: up{job="caseledger"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The node is down, or the scraper's token has ended. No other rule can fire."
