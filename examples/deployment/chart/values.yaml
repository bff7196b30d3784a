# The image holds vLLM and UCM, as this repository's Dockerfile builds it.
image: vllm-with-ucm
imagePullSecrets: []

# The store and its engines run as this user and group, which come to own the two host folders.
user: 10001

nodeSelector:
  nvidia.com/gpu.present: "true"
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

store:
  # These two folders are on the node.
  socketFolder: /run/ucm # An engine mounts it, and sets UCM_SERVER.
  diskFolder: /mnt/nvme/ucm
  # Give any of the store's settings here, as text. docs/settings.md lists them.
  settings:
    cpu_size: 128GiB
    # The default disk_size is a tenth of the drive. Raise it only if diskFolder has a drive to itself.
    # disk_size: 2TB
  # The pool is charged to this container, and may take 90% of its limit.
  resources:
    requests: {cpu: "4", memory: 144Gi}
    limits: {memory: 144Gi}
  # The name of a Secret whose keys become variables: UCM_REMOTE_URL, AWS_ACCESS_KEY_ID and so on.
  remoteSecret: ""
  # The name of a Secret with a key UCM_PEER_DIRECTORY, the URL of a Valkey server. With it, the
  # stores read each other's cache, on TCP ports of their pods' addresses that the kernel chooses.
  peerSecret: ""
  # With peers, let only other stores reach those ports. Your cluster must enforce NetworkPolicies.
  peerNetworkPolicy: true
  # The name of a Secret with a key `keys`, which becomes the key_file.
  keySecret: ""
  # In an upgrade, the new pod starts beside the old one and takes over its pool. Kubernetes then
  # wants room on the node for both pods' requests, although the pool is there once.
  takeOver: false
  port: 9400
  # Turn this on if you run the Prometheus Operator. The pods also have the prometheus.io annotations.
  podMonitor: false

# This engine is an example, to copy into your own deployment of vLLM.
engine:
  enabled: false
  replicas: 1
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  arguments: []
  port: 8000
  resources:
    limits: {nvidia.com/gpu: 1}
