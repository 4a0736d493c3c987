{{/* What routers, coordinators and workers share. */}}

{{/* Their variables, as a map in YAML. They are not flags, so `kubectl exec POD -- flotilla status` works as it is. */}}
{{- define "flotilla.roleEnv" -}}
{{- $name := include "flotilla.fullname" . }}
{{- $values := .Values -}}
POD_IP: {valueFrom: {fieldRef: {fieldPath: status.podIP}}}
POD_NAME: {valueFrom: {fieldRef: {fieldPath: metadata.name}}}
FLOTILLA_CLUSTER: {{ $values.clusterName | default (printf "%s.%s" .Release.Namespace .Release.Name) | quote }}
FLOTILLA_LOG_LEVEL: {{ $values.logging.level }}
FLOTILLA_LOG_FORMAT: {{ $values.logging.format }}
FLOTILLA_CLUSTER_SECRET_FILE: /etc/flotilla/cluster/secret
{{- if $values.mutualTls.enabled }}
FLOTILLA_CLUSTER_TLS_CERT_FILE: /etc/flotilla/cluster-tls/tls.crt
FLOTILLA_CLUSTER_TLS_KEY_FILE: /etc/flotilla/cluster-tls/tls.key
FLOTILLA_CLUSTER_TLS_CA_FILE: /etc/flotilla/cluster-tls/ca.crt
FLOTILLA_CLUSTER_TLS_NAME: {{ $values.mutualTls.serverName | quote }}
{{- end }}
{{- $etcd := include "flotilla.etcdAccess" . | fromYaml }}
FLOTILLA_ETCD: {{ join "," $etcd.endpoints | quote }}
{{- with $etcd.user }}
FLOTILLA_ETCD_USER: {{ quote . }}
FLOTILLA_ETCD_PASSWORD_FILE: /etc/flotilla/etcd-user/password
{{- end }}
{{- if $etcd.caSecret }}
FLOTILLA_ETCD_CA_FILE: /etc/flotilla/etcd-ca/ca.crt
{{- end }}
{{- if $etcd.clientCertificateSecret }}
FLOTILLA_ETCD_CERT_FILE: /etc/flotilla/etcd-client/tls.crt
FLOTILLA_ETCD_KEY_FILE: /etc/flotilla/etcd-client/tls.key
{{- end }}
HOME: /cache
HF_HOME: /cache/huggingface
FLOTILLA_KERNEL_CACHE: /cache/kernels
{{- if or $values.hub.token $values.hub.existingSecret }}
HF_TOKEN:
  valueFrom:
    secretKeyRef:
      name: {{ $values.hub.existingSecret | default (printf "%s-hub" $name) | quote }}
      key: {{ ternary "token" $values.hub.existingSecretKey (empty $values.hub.existingSecret) | quote }}
{{- end }}
{{- with $values.hub.endpoint }}
HF_ENDPOINT: {{ quote . }}
{{- end }}
{{- if $values.hub.offline }}
HF_HUB_OFFLINE: "1"
{{- end }}
{{- with $values.tracing.endpoint }}
OTEL_EXPORTER_OTLP_ENDPOINT: {{ quote . }}
OTEL_EXPORTER_OTLP_PROTOCOL: {{ $values.tracing.protocol }}
OTEL_RESOURCE_ATTRIBUTES: k8s.namespace.name={{ $.Release.Namespace }},k8s.pod.name=$(POD_NAME)
{{- end }}
{{- end }}

{{/* How to reach etcd, in the shape of externalEtcd. */}}
{{- define "flotilla.etcdAccess" -}}
{{- if .Values.externalEtcd.endpoints }}
{{- toYaml .Values.externalEtcd }}
{{- else }}
{{- $name := include "flotilla.componentName" (dict "root" . "component" "etcd") -}}
caSecret: {{ .Values.etcd.existingSecret | default $name | quote }}
clientCertificateSecret: {{ .Values.etcd.existingSecret | default $name | quote }}
endpoints:
  {{- range until (int .Values.etcd.replicas) }}
  - https://{{ $name }}-{{ . }}.{{ $name }}.{{ $.Release.Namespace }}.svc:2379
  {{- end }}
{{- end }}
{{- end }}

{{/* Their volumes, for flotilla.volumes. Takes "root" and "component". */}}
{{- define "flotilla.roleVolumes" -}}
{{- $name := include "flotilla.fullname" .root }}
{{- $values := .root.Values }}
{{- $cache := $values.cache }}
{{- if gt (list $cache.existingClaim $cache.hostPath $cache.persistence.enabled | compact | len) 1 }}
{{- fail "set only one of cache.existingClaim, cache.hostPath and cache.persistence.enabled" }}
{{- end -}}
- {name: tmp, path: /tmp, writable: true, source: {emptyDir: {}}}
- name: cache
  path: /cache
  writable: true
  source:
    {{- if or $cache.existingClaim $cache.persistence.enabled }}
    persistentVolumeClaim: {claimName: {{ $cache.existingClaim | default (printf "%s-cache" $name) | quote }}}
    {{- else if and $cache.hostPath (or (eq .component "worker") $values.hub.offline) }}
    hostPath: {path: {{ quote $cache.hostPath }}, type: Directory}
    {{- else }}
    emptyDir: {}
    {{- end }}
{{- with $values.clusterSecret }}
- name: cluster-secret
  path: /etc/flotilla/cluster
  source:
    secret:
      secretName: {{ .existingSecret | default (printf "%s-cluster" $name) | quote }}
      items: [{key: {{ ternary "cluster-secret" .existingSecretKey (empty .existingSecret) | quote }}, path: secret}]
{{- end }}
{{- with $values.modelVolume }}
- {name: models, path: /models, source: {{ toJson . }}}
{{- end }}
{{- if $values.mutualTls.enabled }}
- name: cluster-tls
  path: /etc/flotilla/cluster-tls
  source: {secret: {secretName: {{ $values.mutualTls.existingSecret | default (printf "%s-cluster-tls" $name) | quote }}}}
{{- end }}
{{- $etcd := include "flotilla.etcdAccess" .root | fromYaml }}
{{- if $etcd.user }}
- name: etcd-user
  path: /etc/flotilla/etcd-user
  source:
    secret:
      secretName: {{ required "externalEtcd.user is set, so externalEtcd.passwordSecret must name the Secret with its password" $etcd.passwordSecret | quote }}
      items: [{key: {{ quote $etcd.passwordSecretKey }}, path: password}]
{{- end }}
{{- with $etcd.caSecret }}
- {name: etcd-ca, path: /etc/flotilla/etcd-ca, source: {secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}}}
{{- end }}
{{- with $etcd.clientCertificateSecret }}
- {name: etcd-client, path: /etc/flotilla/etcd-client, source: {secret: {secretName: {{ quote . }}}}}
{{- end }}
{{- end }}

{{/*
Their environment, with "env" added, then their volumes, with "volumes" added. It ends a role's container, and also takes
what those of _pod.tpl do.
*/}}
{{- define "flotilla.roleContainerEnd" -}}
{{- $env := merge (.env | fromYaml) (include "flotilla.roleEnv" .root | fromYaml) }}
{{- $volumes := concat (include "flotilla.roleVolumes" . | fromYamlArray) (.volumes | default "[]" | fromYamlArray) }}
{{- $context := pick . "root" "component" "values" }}
    args: {{ include "flotilla.extraArgs" .values }}
    {{- include "flotilla.containerFields" (merge (dict "env" $env) $context) | nindent 4 }}
{{- include "flotilla.volumes" (merge (dict "volumes" $volumes) $context) }}
{{- end }}

{{/* A token in a variable is read once, so a new one must restart the pods. */}}
{{- define "flotilla.roleAnnotations" -}}
{{- with .Values.hub.token }}checksum/hub-token: {{ sha256sum . | quote }}{{ end }}
{{- end }}

{{/* Takes "port" and "scheme". A busy node must not get a process killed, so liveness waits a minute. */}}
{{- define "flotilla.liveness" -}}
livenessProbe:
  httpGet: {path: /health, port: {{ .port }}, scheme: {{ .scheme | default "HTTP" }}}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}

{{/*
A Deployment's metadata, then the start of its spec. It also takes "wanted", the count in the values or nil.

The count is applied when it is new, and otherwise belongs to whoever scaled last. Where it can be, the field is left
out: Helm cannot conflict over a field that a revision does not hold, so rollbacks keep the scaled count too. It cannot
be left out while Helm may be its only owner, because dropping it then resets it to 1.
*/}}
{{- define "flotilla.deploymentHead" -}}
{{- $live := lookup "apps/v1" "Deployment" .root.Release.Namespace (include "flotilla.componentName" .) }}
{{- $before := dig "metadata" "annotations" dict $live }}
{{- $wanted := ternary "" (toJson .wanted) (kindIs "invalid" .wanted) }}
{{- $isScaled := false }}
{{- $isServerSide := false }}
{{- range dig "metadata" "managedFields" list $live }}
{{- $isScaled = or $isScaled (eq (.subresource | default "") "scale") }}
{{- $isServerSide = or $isServerSide (and (eq .operation "Apply") (hasPrefix "helm" .manager)) }}
{{- end }}
{{- $replicas := "" }}
{{- if not $live }}
{{- $replicas = ternary "" $wanted (eq $wanted "1") }}
{{- else if and $wanted (ne $wanted (get $before "flotilla/replicas-in-values")) }}
{{- $replicas = $wanted }}
{{- else if and (eq (get $before "flotilla/replicas-in-manifest") "true") (not (and $isScaled $isServerSide)) }}
{{- $replicas = toJson $live.spec.replicas }}
{{- end }}
{{- $annotations := dict "flotilla/replicas-in-values" $wanted "flotilla/replicas-in-manifest" (ne $replicas "") -}}
apiVersion: apps/v1
kind: Deployment
{{ include "flotilla.metadata" (merge (dict "annotations" $annotations) (pick . "root" "component" "pool")) }}
spec:
  {{- with $replicas }}
  replicas: {{ . }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "flotilla.selectorLabels" . | nindent 6 }}
{{- end }}

{{- define "flotilla.disruptionBudget" -}}
{{- if .values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "flotilla.metadata" (pick . "root" "component" "pool") }}
spec:
  maxUnavailable: {{ toJson .values.podDisruptionBudget.maxUnavailable }}
  # A pod that serves nothing must not hold up a node's drain.
  unhealthyPodEvictionPolicy: {{ ternary "IfHealthyBudget" "AlwaysAllow" (eq .component "etcd") }}
  selector:
    matchLabels:
      {{- include "flotilla.selectorLabels" . | nindent 6 }}
{{- end }}
{{- end }}

{{/* A Service that lists a component's pods, ready or not. It also takes "ports", a map from name to number. */}}
{{- define "flotilla.headlessService" }}
---
apiVersion: v1
kind: Service
{{ include "flotilla.metadata" (merge (dict "labels" (dict "flotilla/service" "pods")) (pick . "root" "component" "pool")) }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "flotilla.selectorLabels" . | nindent 4 }}
  ports:
    {{- range $name, $port := .ports }}
    - {name: {{ $name }}, port: {{ $port }}, targetPort: {{ $name }}}
    {{- end }}
{{- end }}
