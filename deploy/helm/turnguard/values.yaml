# `audit` only records. `enforce` denies, and lets no labelled container start unguarded.
mode: audit
# Under enforce, a container whose agent has no baseline does not start. Otherwise that agent learns.
requireBaseline: false

image:
  # Where you have pushed target/image/turnguard.tar.
  repository: localhost/turnguard
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The keys of turnguard.toml. An agent's name is NAMESPACE.LABEL.
config:
  export:
    metrics: 0.0.0.0:9464
# The agents whose runtime may read its service account's token. Their tools still may not.
serviceAccountGrants: []
# Such as OTEL_EXPORTER_OTLP_HEADERS.
env: []

# The node's folder from which the container runtime starts NRI plugins.
nriPluginFolder: /opt/nri/plugins

# These need the Prometheus operator's resources.
podMonitor: false
prometheusRule: false
# A ConfigMap for Grafana's sidecar.
dashboard: false

resources:
  requests:
    cpu: 50m
    memory: 192Mi
  limits:
    memory: 4Gi
maxUnavailable: 10%
priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
podAnnotations: {}
