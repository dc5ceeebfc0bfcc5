{{- if eq .Values.layout "daemonset" -}}
# What an engine's pod needs to use the DaemonSet's sidecar: the node, the group, the variable and the volume.
apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-client
  annotations: {helm.sh/hook: test, helm.sh/hook-delete-policy: "before-hook-creation,hook-succeeded"}
spec:
  {{- include "kvside.podSpec" . | nindent 2 }}
  nodeSelector: {{ include "kvside.nodeSelector" . }}
  restartPolicy: Never
  securityContext:
    supplementalGroups: [7070]
  containers:
    - name: client
      image: {{ include "kvside.image" . }}
      command:
        - sh
        - -ec
        - |
          kvctl ping --wait 60
          echo hello | kvctl -n kvside-test put greeting -
          kvctl -n kvside-test get greeting
          kvctl -n kvside-test flush
      env:
        - {name: KVSIDE_DIR, value: /kvside}
      securityContext: {{- include "kvside.restricted" 1000 | nindent 8 }}
      volumeMounts:
        - {name: kvside, mountPath: /kvside}
  volumes:
    - name: kvside
      hostPath: {path: {{ include "kvside.hostPath" . }}, type: Directory}
{{- end }}
