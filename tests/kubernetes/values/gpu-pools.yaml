# Several cards, RDMA, and everything that faces outwards.
models:
  - {source: Qwen/Qwen3-32B, name: chat, aliases: [assistant], pool: h100, tp: 8, pp: 2, maxModelLen: 1000000}
  - {source: Qwen/Qwen3-8B, pool: l4, minReplicas: 0, maxReplicas: auto, enablePrefixCaching: false, enforceEager: true}
  - {source: HuggingFaceTB/SmolLM2-135M-Instruct, name: small, pool: cpu, gpuMemoryUtilization: 0.5}
hub: {token: hf_example}
cache: {persistence: {enabled: true, storageClass: shared}}
auth: {apiKeys: {alice: sk-alice, bob: sk-bob}}
tls: {existingSecret: public, caKey: ca.crt}
mutualTls: {enabled: true}
service: {type: LoadBalancer, httpPort: 443, httpNodePort: 30443, loadBalancerSourceRanges: [10.0.0.0/8]}
ingress:
  http: {enabled: true, className: nginx, hosts: [llm.example], tlsSecret: edge}
  grpc: {enabled: true, className: nginx, hosts: [grpc.llm.example], tlsSecret: edge}
networkPolicy:
  clients: [{namespaceSelector: {matchLabels: {team: search}}}]
  nodeCidrs: [10.1.0.0/16]
monitoring:
  serviceMonitor: {enabled: true, labels: {release: prometheus}}
  prometheusRule: {enabled: true}
  dashboards: {enabled: true}
tracing: {endpoint: "http://collector:4317", protocol: grpc}
commonLabels: {cost-centre: 4711}
env: {OTEL_TRACES_SAMPLER_ARG: 0.1}
worker:
  env: {NCCL_DEBUG: WARN}
  ipcLock: true
  autoscaling: {prometheusUrl: "http://prometheus:9090"}
pools:
  h100:
    replicas: 2
    gpus: 8
    hostNetwork: true
    rdmaResources: {rdma/ib: 1}
    runtimeClassName: nvidia
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
    tolerations: [{key: dedicated, operator: Exists}]
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms: [{matchExpressions: [{key: fabric, operator: In, values: [a]}]}]
    env: {NCCL_IB_HCA: mlx5, NODE: {valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}}
    extraVolumes: [{name: topology, configMap: {name: topology}}]
    extraVolumeMounts: [{name: topology, mountPath: /etc/nccl}]
  l4:
    ipcLock: false
    autoscaling: {enabled: true}
  cpu:
    device: cpu
    ipcLock: false
    threads: 4
    memory: 4GiB
    autoscaling: {enabled: true, provider: hpa}
