{{- define "turnguard.labels" -}}
app.kubernetes.io/name: turnguard
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "turnguard.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "turnguard.placement" -}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
enableServiceLinks: false
{{- end }}

{{/* In most images /var/run is a link to /run, and in some a folder. */}}
{{- define "turnguard.config" -}}
{{- $config := deepCopy .Values.config }}
{{- range $agent := .Values.serviceAccountGrants }}
{{- range list "/run" "/var/run" }}
{{- $grant := dict "path" (printf "%s/secrets/kubernetes.io/serviceaccount" .) "to" "runtime" "agent" $agent }}
{{- $_ := set $config "grants" (append ($config.grants | default list) $grant) }}
{{- end }}
{{- end }}
{{- toJson $config }}
{{- end }}
