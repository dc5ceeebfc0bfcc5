# An engine with a sidecar of its own, on Kubernetes 1.29 or later. The cache lasts as long as the pod.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: engine}
  template:
    metadata:
      labels: {app.kubernetes.io/name: engine, kvside/peer: "true"}
    spec:
      securityContext:
        # Every container joins this group, which may use the cache and read the key's file.
        fsGroup: 7070
        fsGroupChangePolicy: OnRootMismatch
      initContainers:
        - name: kvside
          image: registry.example/kvside:0.2.0
          # It is ready before the engine starts, and stops after it.
          restartPolicy: Always
          args:
            - --size=16GiB
            - --group=7070
            - --listen=[$(POD_IP)]:7070
            - --ucx-port=7071
            - --peer=kvside-peers:7070
            - --cluster-key=/etc/kvside-key/cluster.key
            - --http=[$(POD_IP)]:7090
          env:
            - {name: KVSIDE_DIR, value: /kvside/cache}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: peers, containerPort: 7070}
            - {name: kvside-http, containerPort: 7090}
          resources:
            # The sidecar fills the arena, so all of that counts here, with its metadata and buffers.
            requests: {cpu: "2", memory: 18Gi}
            limits: {memory: 18Gi}
          # A first start takes as long as filling the arena does.
          startupProbe:
            httpGet: {path: /readyz, port: kvside-http}
            periodSeconds: 2
            failureThreshold: 450
          livenessProbe:
            httpGet: {path: /healthz, port: kvside-http}
            timeoutSeconds: 5
          securityContext:
            runAsNonRoot: true
            runAsUser: 7070
            runAsGroup: 7070
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: kvside, mountPath: /kvside}
            - {name: kvside-key, mountPath: /etc/kvside-key, readOnly: true}
      containers:
        - name: engine
          # vLLM, with kvside's Python package.
          image: registry.example/vllm-kvside:0.2.0
          command:
            - vllm
            - serve
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --kv-transfer-config
            - >-
              {"kv_connector": "KvsideConnector", "kv_connector_module_path": "kvside.vllm",
              "kv_role": "kv_both"}
          env:
            - {name: KVSIDE_DIR, value: /kvside/cache}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: kvside, mountPath: /kvside}
      volumes:
        - name: kvside
          emptyDir: {medium: Memory, sizeLimit: 17Gi}
        - name: kvside-key
          secret: {secretName: kvside-key, defaultMode: 0440}
---
# The policy of peers.yaml shuts every other port of the pod, so this opens the engine's.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: engine
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: engine}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 8000}
