{{- if eq .Values.layout "in-pod" -}}
{{- $engine := .Values.engine -}}
{{- $port := int $engine.port -}}
{{- if and (ge $port 7070) (le $port 7090) }}
{{- fail "engine.port must be outside 7070 to 7090, which are the sidecar's ports" }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "kvside.labels" (list $ "sidecar") | nindent 4 }}
spec:
  replicas: {{ int $engine.replicas }}
  selector:
    matchLabels: {{- include "kvside.labels" (list $ "sidecar") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvside.labels" (list $ "sidecar") | nindent 8 }}
    spec:
      {{- include "kvside.podSpec" . | nindent 6 }}
      {{- with $engine.nodeSelector }}
      nodeSelector: {{ include "kvside.textMap" . }}
      {{- end }}
      automountServiceAccountToken: false
      {{- with $.Values.serviceAccountName }}
      serviceAccountName: {{ toJson . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ int .Values.stopSeconds }}
      securityContext:
        # Every container joins this group, which may use the cache.
        fsGroup: 7070
        fsGroupChangePolicy: OnRootMismatch
      initContainers:
        - {{ include "kvside.sidecar" (list $ "/kvside/cache") | indent 10 | trim }}
          # The sidecar starts before the engine, and stops after it. It has no probe: a failed one would keep the engine
          # from starting or take it out of the Service, though the engine can serve without a cache.
          restartPolicy: Always
      containers:
        - name: engine
          image: {{ required "set engine.image to the image that you built from deploy/engine.Containerfile" $engine.image | toJson }}
          command:
            {{- range $engine.command }}
            - {{ include "kvside.word" . }}
            {{- else }}
            - vllm
            - serve
            - {{ required "set engine.model, or engine.command for another engine than vLLM" $engine.model | include "kvside.word" }}
            - --port={{ $port }}
            - --kv-transfer-config
            - '{"kv_connector": "kvside", "kv_role": "kv_both"}'
            {{- end }}
            {{- range $engine.args }}
            - {{ include "kvside.word" . }}
            {{- end }}
          env:
            - {name: KVSIDE_DIR, value: /kvside/cache}
            # The image need not know the user. Engines keep their downloads and compiled kernels at home.
            - {name: USER, value: engine}
            - {name: HOME, value: /home/engine}
            {{- with $engine.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: http, containerPort: {{ $port }}}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- $engine.resources | default (dict "limits" (dict "memory" "16Gi" "nvidia.com/gpu" 1)) | toYaml | nindent 12 }}
          securityContext: {{- include "kvside.restricted" $engine.user | nindent 12 }}
          volumeMounts:
            - {name: kvside, mountPath: /kvside}
            - {name: engine-home, mountPath: /home/engine}
            - {name: engine-shm, mountPath: /dev/shm}
            {{- with $engine.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: kvside
          emptyDir: {medium: Memory, sizeLimit: {{ include "kvside.memory" . }}}
        {{- include "kvside.sidecarVolumes" . | nindent 8 }}
        - name: engine-home
          emptyDir: {}
        # A container's own has 64 MiB, which is too little for an engine's workers.
        - name: engine-shm
          emptyDir: {medium: Memory}
        {{- with $engine.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "kvside.labels" (list $ "sidecar") | nindent 4 }}
spec:
  selector: {{- include "kvside.labels" (list $ "sidecar") | nindent 4 }}
  ports:
    - {name: http, port: {{ $port }}, targetPort: http}
{{- end }}
