# The release that lifecycle.py installs.
model: HuggingFaceTB/SmolLM2-135M-Instruct
modelOptions: {name: smol, maxModelLen: 512, kvPages: 256}
device: cpu
auth: {apiKeys: {tester: sk-of-the-test}}
mutualTls: {enabled: true}
# Requests are also weights: on a small node, the workers must not starve what keeps time.
etcd:
  resources: {requests: {cpu: 200m}}
worker:
  resources: {requests: {cpu: 25m}}
  threads: 1
  # As on GPUs, where the old pod must go before the new one comes.
  rollout: {maxSurge: 0}
