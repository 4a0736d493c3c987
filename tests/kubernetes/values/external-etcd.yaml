# The least that the chart can make.
device: cpu
externalEtcd:
  endpoints: ["https://etcd-0.example:2379", "https://etcd-1.example:2379"]
  user: flotilla
  passwordSecret: etcd-password
  caSecret: etcd-ca
  clientCertificateSecret: etcd-client
networkPolicy: {enabled: false}
router: {replicas: 1, shutdownDelaySeconds: 0, podDisruptionBudget: {enabled: false}}
coordinator: {replicas: 1, podDisruptionBudget: {enabled: false}, extraArgs: [--arrival-wait, 2]}
worker: {replicas: 0, podDisruptionBudget: {enabled: false}}
