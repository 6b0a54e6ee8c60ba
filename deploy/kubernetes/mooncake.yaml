# Engines that lend their memory to Mooncake, over TCP. docs/operations.md says what to fill in.
apiVersion: v1
kind: ConfigMap
metadata:
  name: kvpool-mooncake
data:
  pool.json: |
    {"kv_connector": "AscendStoreConnector", "kv_role": "kv_both",
     "kv_connector_extra_config": {"backend": "mooncake"}}
  mooncake.json: |
    {"master_server_address": "kvpool-master:50051", "metadata_server": "P2PHANDSHAKE",
     "protocol": "tcp", "global_segment_size": "32GB"}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvpool-mooncake
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a new pod needs the old one's NPU
  selector:
    matchLabels: {app: kvpool-mooncake}
  template:
    metadata:
      labels: {app: kvpool-mooncake}
    spec:
      terminationGracePeriodSeconds: 100 # the sleep, --shutdown-timeout, and 30 s for saves
      enableServiceLinks: false # a Service named vllm would set VLLM_PORT
      securityContext:
        # One id for all who use the pool. Add the group of the NPU's device files to
        # supplementalGroups. With fsGroup, set fsGroupChangePolicy: OnRootMismatch, since a new
        # owner during start-up looks like new weights.
        runAsUser: 1000
        runAsGroup: 1000
        runAsNonRoot: true
      containers:
        - name: engine
          image: vllm-kvpool:1 # from deploy/Dockerfile
          args:
            - vllm
            - serve
            - /models/Qwen3-8B
            - --port=8000
            - --shutdown-timeout=60 # without it, SIGTERM aborts requests and loses their saves
            - --enable-prompt-tokens-details # each reply shows its cached_tokens
            - --kv-transfer-config=$(POOL)
          env:
            - name: POOL
              valueFrom:
                configMapKeyRef: {name: kvpool-mooncake, key: pool.json}
            - {name: HOME, value: /tmp} # the image does not know the user id
            - {name: USER, value: vllm}
            - {name: MOONCAKE_CONFIG_PATH, value: /etc/kvpool/mooncake.json}
            - name: VLLM_HOST_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits:
              huawei.com/Ascend910: 1 # the name depends on the chip
              memory: 72Gi # the engine's own, and global_segment_size for each rank
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe: # a probe of the store would take every engine out when it fails
            httpGet: {path: /health, port: http}
          lifecycle:
            preStop:
              exec:
                command: [sleep, "10"] # until the Service sends no more requests
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: settings, mountPath: /etc/kvpool, readOnly: true}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 4Gi} # vLLM's queues
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: settings
          configMap: {name: kvpool-mooncake}
---
apiVersion: v1
kind: Service
metadata:
  name: kvpool-mooncake
spec:
  selector: {app: kvpool-mooncake}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvpool-master
spec:
  replicas: 1
  strategy: {type: Recreate} # two masters would be two pools
  selector:
    matchLabels: {app: kvpool-master}
  template:
    metadata:
      labels: {app: kvpool-master}
    spec:
      securityContext: {runAsUser: 1000, runAsGroup: 1000, runAsNonRoot: true}
      containers:
        - name: master
          # From deploy/Dockerfile, with Mooncake 0.3.13 or later. The master of 0.3.11, which
          # vllm-ascend 0.23's image has, starts only as root and with the NPU's libraries.
          image: vllm-kvpool:1
          args: [mooncake_master, --rpc_port=50051, --default_kv_lease_ttl=11000]
          ports:
            - {name: rpc, containerPort: 50051}
            - {name: metrics, containerPort: 9003}
          readinessProbe:
            tcpSocket: {port: rpc}
---
apiVersion: v1
kind: Service
metadata:
  name: kvpool-master
spec:
  selector: {app: kvpool-master}
  ports:
    - {name: rpc, port: 50051, targetPort: rpc}
    - {name: metrics, port: 9003, targetPort: metrics}
---
# Mooncake checks no caller, so only the pool's own pods may reach any port but vLLM's.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvpool-mooncake
spec:
  podSelector:
    matchExpressions:
      - {key: app, operator: In, values: [kvpool-mooncake, kvpool-master]}
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app, operator: In, values: [kvpool-mooncake, kvpool-master]}
    - ports:
        - {port: 8000}
