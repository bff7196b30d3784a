# One store on each GPU node, which the engines there share, and Valkey between the nodes.
# The image comes from this repository's Dockerfile.
#   kubectl create secret generic ucm --from-literal=url=valkey://:PASSWORD@valkey:6379
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ucm
spec:
  selector:
    matchLabels: {app: ucm}
  template:
    metadata:
      labels: {app: ucm}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      containers:
        - name: ucm
          image: vllm-with-ucm
          command: [ucm, serve]
          env:
            - {name: UCM_SERVER, value: /run/ucm/ucm.sock}
            - {name: UCM_CPU_SIZE, value: 128GiB}
            - {name: UCM_DISK_PATH, value: /cache}
            - {name: UCM_DISK_SIZE, value: 2TB}
            - name: UCM_REMOTE_URL
              valueFrom:
                secretKeyRef: {name: ucm, key: url}
          resources:
            # The pool is charged to this container, and may take 90% of its limit.
            requests: {cpu: "4", memory: 144Gi}
            limits: {memory: 144Gi}
          volumeMounts:
            - {name: socket, mountPath: /run/ucm}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: socket
          hostPath: {path: /run/ucm, type: DirectoryOrCreate}
        - name: cache
          hostPath: {path: /mnt/nvme/ucm, type: DirectoryOrCreate}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      containers:
        - name: vllm
          image: vllm-with-ucm
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct, --kv-transfer-config]
          args: ['{"kv_connector": "UCMConnector", "kv_role": "kv_both"}']
          env:
            - {name: UCM_SERVER, value: /run/ucm/ucm.sock}
          ports:
            - containerPort: 8000
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: socket, mountPath: /run/ucm}
      volumes:
        - name: socket
          hostPath: {path: /run/ucm, type: DirectoryOrCreate}
