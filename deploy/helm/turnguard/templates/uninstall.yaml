{{- $name := printf "%s-uninstall" .Release.Name }}
{{- $hook := toJson (dict "helm.sh/hook" "pre-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  annotations: {{ $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  annotations: {{ $hook }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ .Release.Name | quote }}], verbs: [get, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  annotations: {{ $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  annotations: {{ set (fromJson $hook) "helm.sh/hook-weight" "1" | toJson }}
spec:
  backoffLimit: 2
  template:
    spec:
      {{- include "turnguard.placement" . | nindent 6 }}
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      containers:
        - name: uninstall
          {{- include "turnguard.image" . | nindent 10 }}
          command: [turnguard-cluster, uninstall, --daemon-set={{ .Release.Name }}]
          securityContext:
            runAsUser: 65530
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities: {drop: [ALL]}
