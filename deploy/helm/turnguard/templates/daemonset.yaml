{{- $folders := dict "state" "/var/lib/turnguard" "programs" "/var/lib/turnguard-node" "sockets" "/run/turnguard" "node" "/run/turnguard-node" }}
{{- $kernel := dict "bpf" "/sys/fs/bpf" "security" "/sys/kernel/security" "cgroup" "/sys/fs/cgroup" }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  labels:
    {{- include "turnguard.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "turnguard.labels" . | nindent 6 }}
      app.kubernetes.io/component: node
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "turnguard.labels" . | nindent 8 }}
        app.kubernetes.io/component: node
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "turnguard.placement" . | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}
      # The token is mounted below, for root alone, since the daemon reads attackers' text.
      automountServiceAccountToken: false
      priorityClassName: {{ .Values.priorityClassName | quote }}
      # The probes know processes by the node's own numbers.
      hostPID: true
      containers:
        - name: turnguard
          {{- include "turnguard.image" . | nindent 10 }}
          command:
            - turnguard-cluster
            - node
            - --daemon-set={{ .Release.Name }}
            {{- if eq .Values.mode "enforce" }}
            - --enforce
            {{- end }}
            {{- if .Values.requireBaseline }}
            - --require-baseline
            {{- end }}
          env:
            - name: TURNGUARD_CONFIG
              value: {{ include "turnguard.config" . | replace "$" "$$" | quote }}
            - name: TURNGUARD_POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: TURNGUARD_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9464}
            - {name: health, containerPort: 9465}
          startupProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 20
            timeoutSeconds: 15
          resources: {{ toJson .Values.resources }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            # The runtimes' own profiles forbid pinning probes, and looking at other containers' processes.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
            capabilities:
              drop: [ALL]
              add:
                # To load the probes.
                - BPF
                - PERFMON
                - NET_ADMIN
                - SYS_ADMIN
                - SYS_RESOURCE
                # To label and read agents' processes.
                - KILL
                - SYS_PTRACE
                - DAC_OVERRIDE
                # For the daemon to become a user with no rights.
                - CHOWN
                - FOWNER
                - SETGID
                - SETPCAP
                - SETUID
                # For the NRI plugin to enter the node's mounts.
                - SYS_CHROOT
          volumeMounts:
            {{- range $name, $path := merge (dict) $folders $kernel }}
            - {name: {{ $name }}, mountPath: {{ $path }}, readOnly: {{ has $name (list "security" "cgroup") }}}
            {{- end }}
            - {name: plugins, mountPath: /opt/nri/plugins}
            - {name: config, mountPath: /etc/turnguard}
            - {name: temporary, mountPath: /tmp}
            - {name: account, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
      volumes:
        {{- range $name, $path := $folders }}
        - {name: {{ $name }}, hostPath: {path: {{ $path }}, type: DirectoryOrCreate}}
        {{- end }}
        {{- range $name, $path := $kernel }}
        - {name: {{ $name }}, hostPath: {path: {{ $path }}, type: Directory}}
        {{- end }}
        - {name: plugins, hostPath: {path: {{ .Values.nriPluginFolder | quote }}, type: DirectoryOrCreate}}
        - {name: config, emptyDir: {}}
        - {name: temporary, emptyDir: {}}
        - name: account
          projected:
            defaultMode: 0400
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
              - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
