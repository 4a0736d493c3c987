# Nothing is fetched from outside, and nothing is generated.
model: /models/llama
modelVolume: {persistentVolumeClaim: {claimName: models}}
global: {imageRegistry: mirror.example/team, imagePullSecrets: [mirror]}
hub: {offline: true, existingSecret: hub, existingSecretKey: HF_TOKEN}
cache: {hostPath: /var/cache/flotilla}
auth: {existingSecret: keys}
test: {apiKeyName: smoke}
clusterSecret: {existingSecret: own}
mutualTls: {enabled: true, existingSecret: own-tls, serverName: internal.example}
etcd: {existingSecret: own-etcd, replicas: 5, persistence: {storageClass: fast, retain: true}}
serviceAccount: {create: false, name: inference}
ipFamily: IPv6
