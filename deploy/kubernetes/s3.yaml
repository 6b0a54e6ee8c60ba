# Engines that keep hot KV in their pod's memory, and share through a bucket.
# docs/operations.md says what to fill in. The Secret kvpool-s3 has the AWS_* variables.
# docs/stores.md#s3 gives those of OBS, OSS and AWS.
#
#   kubectl create secret generic kvpool-s3 --from-env-file=s3.env
#   kubectl apply -f deploy/kubernetes/s3.yaml
#   kubectl exec deployment/kvpool-s3 -- sh -c 'kvpool doctor --kv-transfer-config "$POOL"'
#
# Each pod has its own arena, so run `kvpool clear` in each. For a node's pods to share one and keep
# it through a rollout, mount the host's /dev/shm with hostPath. The arena is then charged to the
# container that made it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: kvpool-s3
data:
  pool.json: |
    {"kv_connector": "AscendStoreConnector", "kv_role": "kv_both",
     "kv_connector_extra_config": {"backend": ["memory", "s3"], "memory_capacity": "32GB",
                                   "s3_url": "s3://my-bucket/kvpool"}}
  # The same bucket, for the job below. Its pod has no arena, which would fail the command.
  bucket.json: |
    {"kv_connector": "AscendStoreConnector", "kv_role": "kv_both",
     "kv_connector_extra_config": {"backend": "s3", "s3_url": "s3://my-bucket/kvpool"}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvpool-s3
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a new pod needs the old one's NPU
  selector:
    matchLabels: {app: kvpool-s3}
  template:
    metadata:
      labels: {app: kvpool-s3}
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
                configMapKeyRef: {name: kvpool-s3, key: pool.json}
            - {name: HOME, value: /tmp} # the image does not know the user id
            - {name: USER, value: vllm}
          envFrom:
            - secretRef: {name: kvpool-s3}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits:
              huawei.com/Ascend910: 1 # the name depends on the chip
              memory: 72Gi # the engine's own, and all of /dev/shm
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
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 36Gi} # the arena, and vLLM's queues
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
---
apiVersion: v1
kind: Service
metadata:
  name: kvpool-s3
spec:
  selector: {app: kvpool-s3}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Engines remove expired objects themselves. This does so while none runs.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: kvpool-s3-expiry
spec:
  schedule: "0 * * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      template:
        spec:
          restartPolicy: Never
          securityContext: {runAsUser: 1000, runAsGroup: 1000, runAsNonRoot: true}
          containers:
            - name: clear
              image: vllm-kvpool:1 # from deploy/Dockerfile
              args: [kvpool, clear, --expired, "--kv-transfer-config=$(POOL)"]
              env:
                - name: POOL
                  valueFrom:
                    configMapKeyRef: {name: kvpool-s3, key: bucket.json}
              envFrom:
                - secretRef: {name: kvpool-s3}
