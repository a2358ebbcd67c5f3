{{- if .Values.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels:
    {{- include "turnguard.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "turnguard.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        - {replacement: turnguard, targetLabel: job}
        # A node's series go on when its pod is replaced.
        - {action: labeldrop, regex: pod}
{{- end }}
{{- if .Values.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels:
    {{- include "turnguard.labels" . | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels:
    {{- include "turnguard.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  turnguard.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
