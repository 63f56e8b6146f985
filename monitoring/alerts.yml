# Prometheus rules for the metrics of tokenferry.observe. Test them with:
#   promtool test rules alerts.test.yml
groups:
  - name: tokenferry
    rules:
      - alert: TokenferryIntegrityFailure
        expr: increase(tokenferry_refusals_total{kind="integrity"}[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A record or a message failed its check on {{ $labels.instance }}.

      - alert: TokenferryRepeatedFailures
        expr: increase(tokenferry_alerts_total{kind=~"integrity|access"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Repeated {{ $labels.kind }} failures on {{ $labels.instance }}.

      - alert: TokenferryAnomaly
        expr: increase(tokenferry_alerts_total{kind=~"spike|slow_link|straggler"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.kind }} on {{ $labels.instance }}; its log says whose.

      - alert: TokenferryAuditFailing
        expr: >-
          sum without (kind) (increase(tokenferry_alerts_total{kind="audit"}[10m])) > 0
          or increase(tokenferry_audit_lost_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The audit log of {{ $labels.instance }} cannot be written.

      - alert: TokenferryTierFailing
        expr: increase(tokenferry_tier_errors_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.tier }} tier of {{ $labels.instance }} keeps failing.

      - alert: TokenferryExchangeExposed
        expr: >-
          sum without (operation)
          (rate(tokenferry_exposed_seconds_total{operation=~"dispatch|combine"}[5m])) > 0.3
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} spends over 30% of its time waiting for the exchange."
