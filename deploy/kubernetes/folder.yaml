# Engines that share a folder on an NFS server. docs/operations.md says what to fill in.
# Keep fs_capacity below the claim's size: its default follows the filesystem, which may be larger.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: kvpool-folder
spec:
  capacity: {storage: 2Ti}
  accessModes: [ReadWriteMany]
  mountOptions: [nfsvers=4.2, lookupcache=positive]
  nfs: {server: nfs.example.com, path: /exports/kvpool} # owned by user 1000, with mode 700
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvpool-folder
spec:
  storageClassName: ""
  volumeName: kvpool-folder
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 2Ti}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: kvpool-folder
data:
  pool.json: |
    {"kv_connector": "AscendStoreConnector", "kv_role": "kv_both",
     "kv_connector_extra_config": {"backend": "file", "fs_storage_path": "/kvpool",
                                   "fs_capacity": "1.8TB"}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvpool-folder
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a new pod needs the old one's NPU
  selector:
    matchLabels: {app: kvpool-folder}
  template:
    metadata:
      labels: {app: kvpool-folder}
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
                configMapKeyRef: {name: kvpool-folder, key: pool.json}
            - {name: HOME, value: /tmp} # the image does not know the user id
            - {name: USER, value: vllm}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits:
              huawei.com/Ascend910: 1 # the name depends on the chip
              memory: 40Gi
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
            - {name: pool, mountPath: /kvpool}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 4Gi} # vLLM's queues
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: pool
          persistentVolumeClaim: {claimName: kvpool-folder}
---
apiVersion: v1
kind: Service
metadata:
  name: kvpool-folder
spec:
  selector: {app: kvpool-folder}
  ports:
    - {name: http, port: 8000, targetPort: http}
