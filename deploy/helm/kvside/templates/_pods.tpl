{{/* What the pods of both layouts have in common. */}}

{{/* Takes (list $ COMPONENT). */}}
{{- define "kvside.labels" -}}
app.kubernetes.io/name: kvside
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "kvside.podSpec" -}}
# The variables of a Service named vllm or kvside would be read as settings.
enableServiceLinks: false
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes the id of the user. This is what the Pod Security level "restricted" asks for. */}}
{{- define "kvside.restricted" -}}
runAsNonRoot: true
runAsUser: {{ int64 . }}
runAsGroup: {{ int64 . }}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes (list $ DIRECTORY). The pod has the volume kvside, and those of kvside.sidecarVolumes. */}}
{{- define "kvside.sidecar" -}}
{{- $directory := last . }}
{{- with first . -}}
name: kvside
image: {{ include "kvside.image" . }}
args:
  - --supervise
  - --size={{ include "kvside.quantity" (include "kvside.mebibytes" (list "size" .Values.size) | atoi) }}B
  - --group=7070
  - --listen=[$(POD_IP)]:7070
  - --peer={{ .Release.Name }}-peers:7070
  - --cluster-key=/etc/kvside-key/cluster.key
  - --transport={{ .Values.transport }}
  - --http=[$(POD_IP)]:7090
  {{- range $name, $value := .Values.settings }}
  {{- $flag := replace "_" "-" $name }}
  {{- if not (regexMatch "^[a-z][a-z-]*$" $flag) }}
  {{- fail (printf "settings has %q; write a flag of kvsided with no dashes in front, such as max-objects" $name) }}
  {{- else if has $flag (list "supervise" "size" "dir" "group" "listen" "cluster-key" "transport" "ucx-port" "http") }}
  {{- fail (printf "settings has %s, which the chart sets itself; see values.yaml" $name) }}
  {{- else if has $flag (list "wipe" "free") }}
  {{- fail (printf "settings has %s, which would discard the cache at each start" $name) }}
  {{- end }}
  {{- range kindIs "slice" $value | ternary $value (list $value) }}
  - {{ printf "--%s=%s" $flag (kindIs "string" . | ternary . (toJson .)) | include "kvside.word" }}
  {{- end }}
  {{- end }}
env:
  - {name: KVSIDE_DIR, value: {{ $directory }}}
  - name: POD_IP
    valueFrom:
      fieldRef: {fieldPath: status.podIP}
  {{- with .Values.env }}{{ toYaml . | nindent 2 }}{{ end }}
ports:
  - {name: kvside-peers, containerPort: 7070}
  - {name: kvside-http, containerPort: 7090}
resources:
  # The sidecar fills the arena, so all of that counts here, with its records and buffers.
  requests: {cpu: {{ toString .Values.cpu | toJson }}, memory: {{ include "kvside.memory" . }}}
  limits:
    memory: {{ include "kvside.memory" . }}
    {{- with .Values.devices }}{{ toYaml . | nindent 4 }}{{ end }}
{{- if .Values.drainSeconds }}
{{- if ge (int .Values.drainSeconds) (int .Values.stopSeconds) }}
{{- fail "drainSeconds must be less than stopSeconds, which includes it" }}
{{- end }}
lifecycle:
  preStop:
    exec:
      # The ping keeps a sidecar that is down from delaying the stop.
      command: [sh, -c, kvctl ping --timeout 2 && kvctl drain --timeout {{ int .Values.drainSeconds }}]
{{- end }}
securityContext:
  {{- include "kvside.restricted" 7070 | nindent 2 }}
  readOnlyRootFilesystem: true
volumeMounts:
  - {name: kvside, mountPath: /kvside}
  - {name: kvside-key, mountPath: /etc/kvside-key, readOnly: true}
  {{- with .Values.volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
{{- end }}

{{- define "kvside.sidecarVolumes" -}}
- name: kvside-key
  secret:
    secretName: {{ .Values.key.existingSecret | default (printf "%s-key" .Release.Name) | toJson }}
    defaultMode: 0440
    # Without the Secret the pod still starts, and the sidecar waits for the key.
    optional: true
{{- with .Values.volumes }}{{ toYaml . | nindent 0 }}{{ end }}
{{- end }}
