{{- if not .Values.key.existingSecret -}}
{{- $name := printf "%s-key" .Release.Name -}}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name | dig "data" "cluster.key" "" -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "kvside.labels" (list $ "sidecar") | nindent 4 }}
data:
  cluster.key: {{ $kept | default (randBytes 32 | b64dec | printf "%x\n" | b64enc) | quote }}
{{- end }}
