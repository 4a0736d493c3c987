# docs/kubernetes.md explains these by task. A value that is not listed here is refused.

# The model to serve: a name on the Hugging Face Hub, or a folder under /models (see modelVolume).
model: ""
# Its options: any field of an entry in `models` but `source`.
modelOptions: {}
# More models. Adding, changing or removing one takes effect on upgrade. Besides `source`, `name` and `aliases`, each
# field is the flag of `flotilla model add` with that name.
models: []
#  - source: Qwen/Qwen3-8B
#    name: chat              # what clients call it; the default is its source
#    aliases: [assistant]
#    revision: main
#    pool: h100              # needed only when there are several pools, and none is called default
#    minReplicas: 1
#    maxReplicas: 4
#    tp: 2                   # also pp, dp and ep. The planner chooses whatever is left out
#    dpAttention: false
#    redundantExperts: 0
#    dtype: bfloat16
#    loadFormat: auto
#    quantization: fp8       # rounds a plain checkpoint. A quantised one needs nothing
#    maxModelLen: 32768
#    maxNumSeqs: 256
#    maxNumBatchedTokens: 8192
#    maxWaitingRequests: 4096
#    gpuMemoryUtilization: 0.9
#    kvPages: 4096
#    enablePrefixCaching: true
#    enforceEager: false
#    stateCacheMemory: 8GiB  # for a hybrid model's prefix cache
#    mediaCacheMemory: 1GiB  # of each worker's host memory
#    languageOnly: false
#    tower: split
#    encoders: 0             # separate workers for each replica's vision tower
#    minPixels: auto
#    maxPixels: auto
#    kvCacheDtype: auto      # or fp8
#    speculative: mtp        # or ngram, or an EAGLE draft
#    speculativeRevision: main
#    numSpeculativeTokens: 3
#    draftLength: auto
#    lora: {sql: acme/sql}   # adapters by name: folders, or Hub names with an optional @REVISION
#    enableLora: true        # room for adapters that come later
#    maxLoras: 8
#    maxLoraRank: 16
#    toolCallParser: auto
#    reasoningParser: auto
#    extraArgs: []

# What workers compute on: cuda or cpu.
device: cuda

global:
  # Replaces the registry of every image.
  imageRegistry: ""
  # Names of Secrets, for every pod.
  imagePullSecrets: []

# Built from deploy/Dockerfile.
image:
  registry: ""
  repository: flotilla
  # For routers, coordinators and CPU workers. The default is the chart's appVersion.
  tag: ""
  # For GPU workers. The default is the tag above with -cuda.
  cudaTag: ""
  # These win over the tags.
  digest: ""
  cudaDigest: ""
  pullPolicy: IfNotPresent

hub:
  # For gated and private models: the token, or a Secret that holds it.
  token: ""
  existingSecret: ""
  existingSecretKey: token
  # A mirror's URL.
  endpoint: ""
  # Use only what the cache has.
  offline: false

# Where downloads and compiled kernels are kept. With none of these, each pod has its own, which goes with it.
cache:
  # A claim that every pod can mount: ReadWriteMany, unless there is one node.
  existingClaim: ""
  # A folder on each worker's node, which user 65532 must be able to write.
  hostPath: ""
  # Makes a claim for every pod to share. It outlives the release.
  persistence:
    enabled: false
    size: 200Gi
    storageClass: ""
    accessModes: [ReadWriteMany]

# A volume's source, such as {persistentVolumeClaim: {claimName: models}}. It is mounted read-only at /models.
modelVolume: {}

# Keys that clients must send. With none, anyone who can reach the Service may use it.
auth:
  # Each key by its name, which usage records carry.
  apiKeys: {}
  # Or a Secret of the same shape. Changes to either apply without a restart.
  existingSecret: ""

# TLS on the routers' two ports.
tls:
  # A Secret with tls.crt and tls.key. Setting it turns TLS on.
  existingSecret: ""
  # For `helm test` and the ServiceMonitor: the entry of that Secret with the issuer's certificate, if it is private.
  caKey: ""
  # For the ServiceMonitor: a name in the certificate. The default is SERVICE.NAMESPACE.svc.
  serverName: ""

# What routers, coordinators and workers must show each other. It is generated once, unless a Secret is named.
clusterSecret:
  existingSecret: ""
  existingSecretKey: cluster-secret

# Encrypts the calls between them, and checks a certificate at both ends.
mutualTls:
  enabled: false
  # A Secret with tls.crt, tls.key and ca.crt, in place of a generated one.
  existingSecret: ""
  # A DNS name in that certificate.
  serverName: flotilla

service:
  type: ClusterIP
  httpPort: 8000
  grpcPort: 8001
  # For the types NodePort and LoadBalancer. Kubernetes chooses those that are null.
  httpNodePort: null
  grpcNodePort: null
  externalTrafficPolicy: ""
  loadBalancerClass: ""
  loadBalancerSourceRanges: []
  annotations: {}

# One Ingress for each protocol, since controllers need to be told which a backend speaks.
ingress:
  http:
    enabled: false
    className: ""
    # Empty is any host.
    hosts: []
    # Prefixes. Add /generate for SGLang's clients.
    # / adds the status page, but also /metrics and /ready, which ask for no key.
    paths: [/v1, /tokenize, /detokenize]
    # The Secret with the certificate for those hosts.
    tlsSecret: ""
    annotations: {}
  grpc:
    enabled: false
    className: ""
    hosts: []
    paths: [/]
    tlsSecret: ""
    annotations: {}

# Every `replicas` below is applied on install and whenever it changes. In between, the count that `kubectl scale` or an
# autoscaler has set is kept.
#
# router, coordinator, worker and etcd each also take these, as a pod or its container does: podAnnotations, podLabels,
# nodeSelector, tolerations, affinity, topologySpreadConstraints, priorityClassName, runtimeClassName, schedulerName,
# podSecurityContext, securityContext, extraVolumes, extraVolumeMounts, initContainers, envFrom and extraArgs; and env, a
# map from each name to its value or to {valueFrom: ...}.

router:
  replicas: 2
  # How long a request is held while no replica can take it, as when the only worker is being replaced.
  resumeTimeoutSeconds: 600
  # Hosts from which pictures and videos may be fetched, such as cdn.example.com or "*.example.com". With none, only
  # `data:` URLs work.
  allowedMediaDomains: []
  # How long a stopping router goes on taking requests, until the Service has let it go.
  shutdownDelaySeconds: 10
  # How long its streams then have to end.
  shutdownTimeoutSeconds: 600
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  podDisruptionBudget: {enabled: true, maxUnavailable: 1}

coordinator:
  replicas: 2
  # A handover takes a moment. But in an upgrade to another version of Flotilla, an old coordinator runs the old
  # workers' replicas until those are replaced, so this should cover the workers' rollout.
  shutdownTimeoutSeconds: 3600
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  podDisruptionBudget: {enabled: true, maxUnavailable: 1}

# The one pool of workers, or what all `pools` start from.
worker:
  # Pods.
  replicas: 1
  # cuda or cpu, in place of the `device` above.
  device: ""
  # GPUs in each pod, with a worker process for each. A tensor group stays within a pod where it can.
  gpus: 1
  gpuResource: nvidia.com/gpu
  # The size of /dev/shm, which NCCL uses between the GPUs of a pod.
  shmSize: 8Gi
  # The most that each process may use for weights and KV, such as 20GiB. The default is what its device has.
  memory: ""
  # Threads on the CPU. The default is the cores that the pod may use.
  threads: null
  # RDMA devices for each pod, such as {rdma/ib: 1}.
  rdmaResources: {}
  # Lets the workers pin memory, which RDMA needs.
  ipcLock: false
  hostNetwork: false
  # Each GPU takes a port, from this one up.
  port: 7000
  # How long a stopping worker may go on serving while its shard moves or its streams end.
  shutdownTimeoutSeconds: 600
  rollout:
    # The default replaces one pod at a time. On GPUs or the host's network the old pod goes first, since there may be no
    # room for both; otherwise the new one comes first.
    maxSurge: null
    maxUnavailable: null
    # How long a new pod must have been ready before the next is replaced.
    minReadySeconds: 5
    # How long a pod may take to be pulled, download and load before the rollout is reported as stalled.
    progressDeadlineSeconds: 3600
  resources:
    requests: {cpu: 100m, memory: 1Gi}
  podDisruptionBudget: {enabled: true, maxUnavailable: 1}
  # Scales the pool on the requests of the models that run on it.
  autoscaling:
    enabled: false
    # keda, or hpa where an adapter serves the two vllm:num_requests series as external metrics.
    provider: keda
    minReplicas: 1
    maxReplicas: 8
    # Waiting requests a pod.
    targetWaitingRequests: 8
    # Running requests a pod. Without it, a busy pool shrinks whenever its queue has been empty for a while.
    targetRunningRequests: 128
    scaleDownDelaySeconds: 600
    # For keda: the Prometheus that scrapes the routers, and a TriggerAuthentication if it needs one.
    prometheusUrl: ""
    authenticationRef: ""

# Pools of workers by name, each with whatever it changes of `worker`. With none, there is one called default.
pools: {}
#  h100: {replicas: 2, gpus: 8, nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}}
#  small: {device: cpu}

# The chart's own etcd. It is left out if externalEtcd.endpoints is set.
etcd:
  # It cannot change after the install.
  replicas: 3
  image:
    registry: quay.io
    repository: coreos/etcd
    tag: v3.5.21
    digest: ""
    pullPolicy: IfNotPresent
  # How much history to keep.
  compactionRetention: 1h
  # A Secret with tls.crt, tls.key and ca.crt, in place of a generated one. Members and clients both show it, so it is
  # for servers and clients, and names *.RELEASE-etcd.NAMESPACE.svc.
  existingSecret: ""
  persistence:
    # Only a lone member can do without.
    enabled: true
    size: 4Gi
    # The default is the cluster's.
    storageClass: ""
    # Keep the claims after `helm uninstall`.
    retain: false
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  podDisruptionBudget: {enabled: true, maxUnavailable: 1}

externalEtcd:
  # Every member, such as https://etcd-0.example:2379.
  endpoints: []
  user: ""
  # A Secret with that user's password.
  passwordSecret: ""
  passwordSecretKey: password
  # A Secret with ca.crt, if etcd's issuer is private.
  caSecret: ""
  # A Secret with tls.crt and tls.key, if etcd asks clients for a certificate.
  clientCertificateSecret: ""

# The cluster's name in etcd. The default is NAMESPACE.RELEASE, so that releases can share one.
clusterName: ""

# Guards what may reach the pods. What they may reach is not limited.
networkPolicy:
  enabled: true
  # Peers, as in a NetworkPolicy's `from`, that may reach the routers. Empty is anyone.
  clients: []
  # Peers that may reach every role's metrics.
  monitoring:
    - namespaceSelector: {}
      podSelector:
        matchExpressions:
          - {key: app.kubernetes.io/name, operator: In, values: [prometheus, prometheus-agent, vmagent, alloy]}
  # The nodes' addresses, from which pools on the host's network call. Empty is any address, if there is such a pool.
  nodeCidrs: []

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's sidecar to find.
  dashboards:
    enabled: false
    # The default is the release's.
    namespace: ""
    labels: {grafana_dashboard: "1"}
    annotations: {}

tracing:
  # An OTLP receiver's URL. Setting it turns traces on; other OTEL_* variables go in `env`.
  endpoint: ""
  # http/protobuf or grpc.
  protocol: http/protobuf

logging:
  level: info
  # json or text.
  format: json

# For routers, coordinators and workers alike. Their own values of the same names are added to these.
env: {}
podAnnotations: {}
podLabels: {}
extraVolumes: []
extraVolumeMounts: []

# For every pod, etcd's too.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}

# No pod calls the Kubernetes API or gets a token for it.
serviceAccount:
  create: true
  name: ""
  annotations: {}

# That of the pods' first address: IPv4 or IPv6.
ipFamily: IPv4

# `helm test` asks each model for a few tokens.
test:
  # The entry of auth.apiKeys or auth.existingSecret to send. The default is the first.
  apiKeyName: ""
  # The default is the Service. Give another if the routers' certificate does not name that.
  url: ""

# For every object.
commonLabels: {}
nameOverride: ""
fullnameOverride: ""
