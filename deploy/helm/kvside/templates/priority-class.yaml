{{/* The name is the whole cluster's. A namespace's name has no dot, so no two releases get the same. */}}
{{- define "kvside.priorityClass" }}kvside.{{ .Release.Namespace }}.{{ .Release.Name }}{{ end }}

{{- if and (eq .Values.layout "daemonset") (not .Values.daemonset.existingPriorityClass) -}}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "kvside.priorityClass" . }}
  labels: {{- include "kvside.labels" (list $ "sidecar") | nindent 4 }}
description: Evicting a node's kvside sidecar frees none of its arena, and costs every engine there its cache.
value: 1000000
# A cache is no reason to evict an engine either.
preemptionPolicy: Never
{{- end }}
