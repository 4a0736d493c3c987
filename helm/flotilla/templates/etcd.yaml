{{- define "flotilla.etcdEnv" -}}
{{- $etcd := .root.Values.etcd }}
{{- $domain := printf "%s.%s.svc" .name .root.Release.Namespace }}
{{- $any := include "flotilla.anyAddress" .root }}
{{- $members := list }}
{{- range until (int $etcd.replicas) }}
{{- $members = append $members (printf "%s-%d=https://%s-%d.%s:2380" $.name . $.name . $domain) }}
{{- end -}}
ETCD_NAME: {valueFrom: {fieldRef: {fieldPath: metadata.name}}}
ETCD_DATA_DIR: /data/etcd
ETCD_INITIAL_CLUSTER: {{ join "," $members }}
ETCD_INITIAL_CLUSTER_TOKEN: {{ $domain }}
ETCD_INITIAL_ADVERTISE_PEER_URLS: https://$(ETCD_NAME).{{ $domain }}:2380
ETCD_ADVERTISE_CLIENT_URLS: https://$(ETCD_NAME).{{ $domain }}:2379
ETCD_LISTEN_CLIENT_URLS: https://{{ $any }}:2379
ETCD_LISTEN_PEER_URLS: https://{{ $any }}:2380
ETCD_LISTEN_METRICS_URLS: http://{{ $any }}:2381
ETCD_AUTO_COMPACTION_MODE: periodic
ETCD_AUTO_COMPACTION_RETENTION: {{ quote $etcd.compactionRetention }}
# The JSON gateway dials this member by an address that its certificate lacks.
ETCD_ENABLE_GRPC_GATEWAY: false
# A member that has moved must not wait for DNS to learn its new address. Its certificate is still checked.
ETCD_EXPERIMENTAL_PEER_SKIP_CLIENT_SAN_VERIFICATION: true
{{- range list "ETCD" "ETCD_PEER" }}
{{ . }}_CLIENT_CERT_AUTH: true
{{ . }}_CERT_FILE: /etc/etcd/tls/tls.crt
{{ . }}_KEY_FILE: /etc/etcd/tls/tls.key
{{ . }}_TRUSTED_CA_FILE: /etc/etcd/tls/ca.crt
{{- end }}
{{- end }}

{{- if not .Values.externalEtcd.endpoints }}
{{- $etcd := .Values.etcd }}
{{- $context := dict "root" . "component" "etcd" "values" $etcd }}
{{- $name := include "flotilla.componentName" $context }}
{{- if and (not $etcd.persistence.enabled) (gt (int $etcd.replicas) 1) }}
{{- fail "an etcd member that loses its data cannot rejoin the others, so etcd.persistence.enabled=false needs etcd.replicas=1" }}
{{- end }}
{{- $founders := dig "metadata" "annotations" "flotilla/members" "" (lookup "apps/v1" "StatefulSet" .Release.Namespace $name) }}
{{- if and $founders (ne $founders (toJson $etcd.replicas)) }}
{{- fail (printf "etcd was founded with %s members, and etcd.replicas cannot change to %v. First delete StatefulSet %s and its claims; the running pods fill the new etcd" $founders $etcd.replicas $name) }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
{{ include "flotilla.metadata" (dict "root" . "component" "etcd" "annotations" (dict "flotilla/members" $etcd.replicas)) }}
spec:
  replicas: {{ int $etcd.replicas }}
  serviceName: {{ $name }}
  # No member is ready without a quorum.
  podManagementPolicy: Parallel
  minReadySeconds: 5
  persistentVolumeClaimRetentionPolicy:
    whenDeleted: {{ ternary "Retain" "Delete" $etcd.persistence.retain }}
    whenScaled: Retain
  selector:
    matchLabels:
      {{- include "flotilla.selectorLabels" $context | nindent 6 }}
  template:
    {{- include "flotilla.podMetadata" $context | nindent 4 }}
    spec:
      {{- include "flotilla.podFields" $context | nindent 6 }}
      containers:
        - name: etcd
          {{- include "flotilla.imageFields" (dict "root" . "image" $etcd.image "tag" $etcd.image.tag "digest" $etcd.image.digest) | nindent 10 }}
          command: [etcd]
          args: {{ include "flotilla.extraArgs" $etcd }}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 3
            timeoutSeconds: 5
          # Not /health: a restart does not bring back a quorum.
          livenessProbe:
            tcpSocket: {port: metrics}
            initialDelaySeconds: 60
            timeoutSeconds: 5
            failureThreshold: 6
          {{- include "flotilla.containerFields" (merge (dict "env" (include "flotilla.etcdEnv" (dict "root" . "name" $name) | fromYaml)) $context) | nindent 10 }}
      {{- $data := dict "name" "data" "path" "/data" "writable" true "source" (ternary dict (dict "emptyDir" dict) $etcd.persistence.enabled) }}
      {{- $tls := dict "name" "tls" "path" "/etc/etcd/tls" "source" (dict "secret" (dict "secretName" ($etcd.existingSecret | default $name))) }}
      {{- include "flotilla.volumes" (merge (dict "volumes" (list $data $tls)) $context) | trimPrefix "\n" | nindent 6 }}
  {{- if $etcd.persistence.enabled }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $etcd.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $etcd.persistence.size }}}
  {{- end }}
{{- include "flotilla.disruptionBudget" $context }}
{{- include "flotilla.headlessService" (merge (dict "ports" (dict "client" 2379 "peer" 2380 "metrics" 2381)) $context) }}
{{- end }}
