rule_files: [alerts.yml]
tests:
  - name: a healthy process raises nothing
    interval: 1m
    input_series:
      - {series: 'tokenferry_refusals_total{instance="a",kind="integrity"}', values: 4x40}
      - {series: 'tokenferry_alerts_total{instance="a",kind="spike"}', values: 1x40}
      - {series: 'tokenferry_alerts_total{instance="a",kind="audit"}', values: 0x40}
      - {series: 'tokenferry_audit_lost_total{instance="a"}', values: 0x40}
      - {series: 'tokenferry_tier_errors_total{instance="a",tier="disk"}', values: 0x15 1x25}
      - {series: 'tokenferry_exposed_seconds_total{instance="a",operation="combine"}', values: 0+12x40}
      - {series: 'tokenferry_exposed_seconds_total{instance="a",operation="load"}', values: 0+40x40}
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS{alertstate="firing"}[40m])', eval_time: 40m, exp_samples: []}

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'tokenferry_refusals_total{instance="a",kind="integrity"}', values: 0x27 1x5}
      - {series: 'tokenferry_alerts_total{instance="a",kind="access"}', values: 0x27 1x5}
      - {series: 'tokenferry_alerts_total{instance="a",kind="straggler"}', values: 0x27 1x5}
      - {series: 'tokenferry_alerts_total{instance="a",kind="audit"}', values: 0x27 1x5}
      - {series: 'tokenferry_audit_lost_total{instance="b"}', values: 0+5x32}
      - {series: 'tokenferry_tier_errors_total{instance="a",tier="remote"}', values: 0+1x32}
      - {series: 'tokenferry_exposed_seconds_total{instance="a",operation="dispatch"}', values: 0+12x32}
      - {series: 'tokenferry_exposed_seconds_total{instance="a",operation="combine"}', values: 0+12x32}
    alert_rule_test:
      - alertname: TokenferryIntegrityFailure
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: integrity}
            exp_annotations: {summary: A record or a message failed its check on a.}
      - alertname: TokenferryRepeatedFailures
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, kind: access}
            exp_annotations: {summary: Repeated access failures on a.}
      - alertname: TokenferryAnomaly
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: straggler}
            exp_annotations: {summary: A straggler on a; its log says whose.}
      - alertname: TokenferryAuditFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: The audit log of a cannot be written.}
          - exp_labels: {severity: critical, instance: b}
            exp_annotations: {summary: The audit log of b cannot be written.}
      - alertname: TokenferryTierFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, tier: remote}
            exp_annotations: {summary: The remote tier of a keeps failing.}
      - alertname: TokenferryExchangeExposed
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: info, instance: a}
            exp_annotations: {summary: a spends over 30% of its time waiting for the exchange.}
