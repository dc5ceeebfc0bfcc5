{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "kvside.labels" (list $ "sidecar") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvside.labels" (list $ "sidecar") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Requests and payload.
    - from:
        - podSelector:
            matchLabels: {{- include "kvside.labels" (list $ "sidecar") | nindent 14 }}
      ports:
        - {port: 7070}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ toJson .Values.networkPolicy.prometheusNamespace }}}
      ports:
        - {port: 7090}
    {{- if eq .Values.layout "in-pod" }}
    # The engine, for everyone.
    - ports:
        - {port: {{ int .Values.engine.port }}}
    {{- end }}
{{- end }}
