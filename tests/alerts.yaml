# For `promtool test rules`.
rule_files: [../deploy/helm/turnguard/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'turnguard_stories_total{agent="a", instance="n"}', values: 0x9 1x30}
      - {series: 'turnguard_enforcing{instance="n"}', values: 1x9 0x30}
      - {series: 'turnguard_enforcing{instance="never"}', values: 0x40}
    alert_rule_test:
      - {alertname: TurnguardStory, eval_time: 5m, exp_alerts: []}
      - alertname: TurnguardStory
        eval_time: 11m
        exp_alerts:
          - exp_labels: {agent: a, instance: "n", severity: warning}
            exp_annotations: {summary: a has a new Attack Story on n. Run `turnguard stories` there.}
      - alertname: TurnguardEnforceLifted
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: "n", severity: critical}
            exp_annotations: {summary: n has gone from enforce to audit.}
