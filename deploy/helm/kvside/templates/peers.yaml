apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-peers
  labels: {{- include "kvside.labels" (list $ "sidecar") | nindent 4 }}
spec:
  clusterIP: None
  # A sidecar serves its peers while it drains, and while the engine in its pod is still loading.
  publishNotReadyAddresses: true
  selector: {{- include "kvside.labels" (list $ "sidecar") | nindent 4 }}
  ports:
    - {name: kvside-peers, port: 7070}
