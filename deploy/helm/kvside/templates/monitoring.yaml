{{- $labels := include "kvside.labels" (list $ "sidecar") | fromYaml }}
{{- $selected := merge (include "kvside.textMap" .Values.monitoring.labels | fromJson) $labels }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- toYaml $selected | nindent 4 }}
spec:
  selector:
    matchLabels: {{- toYaml $labels | nindent 6 }}
  podMetricsEndpoints:
    - port: kvside-http
      # The label "namespace" of kvside_namespace_* names a namespace of the cache, and must not give way to the pod's.
      honorLabels: true
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- toYaml $selected | nindent 4 }}
spec: {{- .Files.Get "files/prometheus-alerts.yml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{- merge (dict "grafana_dashboard" "1") $labels | toYaml | nindent 4 }}
data:
  kvside.json: {{ .Files.Get "files/grafana-dashboard.json" | toJson }}
{{- end }}
