{{/*
A node's arena outlives its pod, so after an uninstall a second DaemonSet frees the arena on each node. Helm waits for
no DaemonSet among hooks, so a Job waits for that one. Helm removes them all once the Job has succeeded.
*/}}
{{- define "kvside.freeHook" -}}
{{- $weight := last . -}}
name: {{ (first .).Release.Name }}-free
labels: {{- include "kvside.labels" (list (first .) "free") | nindent 2 }}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-weight: {{ quote $weight }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- define "kvside.freeContainer" -}}
image: {{ include "kvside.image" . }}
resources:
  requests: {cpu: 10m, memory: 32Mi}
  limits: {memory: 256Mi}
securityContext:
  {{- include "kvside.restricted" 7070 | nindent 2 }}
  readOnlyRootFilesystem: true
{{- end }}

{{- if and (eq .Values.layout "daemonset") .Values.daemonset.freeOnUninstall -}}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "kvside.freeHook" (list $ 0) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "kvside.labels" (list $ "free") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvside.labels" (list $ "free") | nindent 8 }}
    spec:
      {{- include "kvside.podSpec" . | nindent 6 }}
      nodeSelector: {{ include "kvside.nodeSelector" . }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      initContainers:
        - name: free
          {{- include "kvside.freeContainer" . | nindent 10 }}
          # The node's sidecar may still be stopping.
          args: [--dir=/kvside, --free, --lock-wait={{ add .Values.stopSeconds 30 }}]
          volumeMounts:
            - {name: kvside, mountPath: /kvside}
            {{- with .Values.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      containers:
        - name: freed
          {{- include "kvside.freeContainer" . | nindent 10 }}
          command: [sleep, infinity]
      volumes:
        - name: kvside
          hostPath: {path: {{ include "kvside.hostPath" . }}, type: DirectoryOrCreate}
        {{- with .Values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "kvside.freeHook" (list $ 0) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "kvside.freeHook" (list $ 0) | nindent 2 }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ .Release.Name }}-free], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "kvside.freeHook" (list $ 1) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-free}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-free, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "kvside.freeHook" (list $ 2) | nindent 2 }}
spec:
  activeDeadlineSeconds: {{ add .Values.stopSeconds 180 }}
  template:
    metadata:
      labels: {{- include "kvside.labels" (list $ "wait") | nindent 8 }}
    spec:
      {{- include "kvside.podSpec" . | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}-free
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      containers:
        - name: wait
          {{- include "kvside.freeContainer" . | nindent 10 }}
          command: [bash, -c, {{ .Files.Get "files/wait-until-freed.sh" | include "kvside.word" }}, wait-until-freed]
          args: [{{ .Release.Namespace | quote }}, {{ .Release.Name }}-free]
{{- end }}
