{{- if eq .Values.layout "daemonset" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "kvside.labels" (list $ "sidecar") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kvside.labels" (list $ "sidecar") | nindent 6 }}
  # No surge: a directory has one sidecar at a time.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels: {{- include "kvside.labels" (list $ "sidecar") | nindent 8 }}
      annotations: {kubectl.kubernetes.io/default-container: kvside}
    spec:
      {{- include "kvside.podSpec" . | nindent 6 }}
      nodeSelector: {{ include "kvside.nodeSelector" . }}
      priorityClassName: {{ .Values.daemonset.existingPriorityClass | default (include "kvside.priorityClass" .) | toJson }}
      {{- if .Values.daemonset.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      automountServiceAccountToken: false
      {{- with $.Values.serviceAccountName }}
      serviceAccountName: {{ toJson . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ int .Values.stopSeconds }}
      securityContext:
        fsGroup: 7070
      initContainers:
        # The kubelet makes the directory for root, and fsGroup does not apply to a hostPath.
        - name: own-directory
          image: {{ include "kvside.image" . }}
          command: [chown, "7070:7070", /kvside]
          resources:
            requests: {cpu: 10m}
            limits: {memory: 64Mi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
            seccompProfile: {type: RuntimeDefault}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: kvside, mountPath: /kvside}
      containers:
        - {{ include "kvside.sidecar" (list $ "/kvside") | indent 10 | trim }}
          # A rollout stops at the first sidecar that does not become ready.
          readinessProbe:
            httpGet: {path: /readyz, port: kvside-http}
            periodSeconds: 5
            timeoutSeconds: 5
          # This path also answers while the arena is filled.
          livenessProbe:
            httpGet: {path: /healthz, port: kvside-http}
            timeoutSeconds: 5
            failureThreshold: 6
      volumes:
        - name: kvside
          hostPath: {path: {{ include "kvside.hostPath" . }}, type: DirectoryOrCreate}
        {{- include "kvside.sidecarVolumes" . | nindent 8 }}
{{- end }}
