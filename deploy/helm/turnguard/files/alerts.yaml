groups:
  - name: turnguard
    rules:
      - alert: TurnguardStory
        expr: increase(turnguard_stories_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} has a new Attack Story on {{ $labels.instance }}. Run `turnguard stories` there."
      - alert: TurnguardDown
        expr: up{job="turnguard"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The daemon on {{ $labels.instance }} does not answer. Under enforce, its agents' calls are refused."
      - alert: TurnguardEnforceLifted
        expr: turnguard_enforcing == 0 and max_over_time(turnguard_enforcing[1h]) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has gone from enforce to audit."
      - alert: TurnguardCannotDeny
        expr: turnguard_effects_deniable == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot deny effects. Run `turnguard doctor` there."
      - alert: TurnguardBaselineRefused
        expr: turnguard_baseline_refused == 1
        labels: {severity: warning}
        annotations:
          summary: "The ConfigMap of {{ $labels.agent }} is not in force on {{ $labels.instance }}. See its Events."
      - alert: TurnguardLearningUnderEnforce
        expr: turnguard_agent_sealed == 0 and on (instance) turnguard_enforcing == 1
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} still learns on {{ $labels.instance }}, so only the fixed rules guard it."
      - alert: TurnguardStorageFailing
        expr: turnguard_storage_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot store stories."
      - alert: TurnguardEventsLost
        expr: increase(turnguard_lost_events_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The probes on {{ $labels.instance }} lose records of {{ $labels.agent }}. Raise `ring_kib`."
      - alert: TurnguardExportLost
        expr: increase(turnguard_export_dropped_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.exporter }} exporter on {{ $labels.instance }} loses records."
