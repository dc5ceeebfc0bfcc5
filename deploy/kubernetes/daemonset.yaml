# One sidecar for all the engines of a node. The cache outlives their pods, and the sidecar's.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvside
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kvside}
  # No surge: a directory has one sidecar at a time.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvside, kvside/peer: "true"}
    spec:
      nodeSelector: {kvside/enabled: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      securityContext:
        fsGroup: 7070
      initContainers:
        # The kubelet makes the directory for root, and fsGroup does not apply to a hostPath.
        - name: own-directory
          image: registry.example/kvside:0.2.0
          command: [chown, "7070:7070", /kvside]
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: kvside, mountPath: /kvside}
      containers:
        - name: kvside
          image: registry.example/kvside:0.2.0
          args:
            - --size=64GiB
            - --group=7070
            - --listen=[$(POD_IP)]:7070
            - --ucx-port=7071
            - --peer=kvside-peers:7070
            - --cluster-key=/etc/kvside-key/cluster.key
            - --http=[$(POD_IP)]:7090
          env:
            - {name: KVSIDE_DIR, value: /kvside}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: peers, containerPort: 7070}
            - {name: kvside-http, containerPort: 7090}
          resources:
            # The sidecar fills the arena, so all of that counts here, with its metadata and buffers.
            requests: {cpu: "2", memory: 66Gi}
            limits: {memory: 66Gi}
          # A first start takes as long as filling the arena does.
          startupProbe:
            httpGet: {path: /readyz, port: kvside-http}
            periodSeconds: 2
            failureThreshold: 450
          readinessProbe:
            httpGet: {path: /readyz, port: kvside-http}
            timeoutSeconds: 5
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
      volumes:
        - name: kvside
          hostPath: {path: /dev/shm/kvside, type: DirectoryOrCreate}
        - name: kvside-key
          secret: {secretName: kvside-key, defaultMode: 0440}
