{{/* What the pods share. Each takes (dict "root" $ "component" NAME "values" ITS_VALUES ["pool" NAME]). */}}

{{/* It also takes "annotations". */}}
{{- define "flotilla.podMetadata" -}}
{{- $shared := ternary dict .root.Values.AsMap (eq .component "etcd") -}}
metadata:
  labels:
    {{- include "flotilla.strings" (merge (include "flotilla.selectorLabels" . | fromYaml) (.values.podLabels | default dict) ($shared.podLabels | default dict) .root.Values.commonLabels) | nindent 4 }}
  {{- with merge dict (.annotations | default dict) (.values.podAnnotations | default dict) ($shared.podAnnotations | default dict) }}
  annotations:
    {{- include "flotilla.strings" . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* All of a pod's spec but its containers, volumes and grace period. */}}
{{- define "flotilla.podFields" -}}
serviceAccountName: {{ include "flotilla.serviceAccountName" .root }}
automountServiceAccountToken: false
# A Service called flotilla would set FLOTILLA_PORT to a URL.
enableServiceLinks: false
securityContext:
  {{- mergeOverwrite (deepCopy (.root.Values.podSecurityContext | default dict)) (.values.podSecurityContext | default dict) | toYaml | nindent 2 }}
{{- with .root.Values.global.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - {{ ternary . (dict "name" .) (kindIs "map" .) | toJson }}
  {{- end }}
{{- end }}
{{- range $field, $value := pick .values "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "schedulerName" "initContainers" }}
{{- if $value }}
{{ dict $field $value | toYaml }}
{{- end }}
{{- end }}
{{- with .values.nodeSelector }}
nodeSelector:
  {{- include "flotilla.strings" . | nindent 2 }}
{{- end }}
{{- if and (not .values.affinity) (has .component (list "router" "coordinator" "etcd")) }}
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels:
              {{- include "flotilla.selectorLabels" . | nindent 14 }}
{{- end }}
{{- end }}

{{/* A container's resources, security context and variables. It also takes "env", the chart's own variables. */}}
{{- define "flotilla.containerFields" -}}
{{- $security := mergeOverwrite (deepCopy (.root.Values.securityContext | default dict)) (deepCopy (.values.securityContext | default dict)) }}
{{- if .values.ipcLock }}
{{- $capabilities := $security.capabilities | default dict }}
{{- $_ := set $security "capabilities" (set $capabilities "add" (append ($capabilities.add | default list) "IPC_LOCK" | uniq)) }}
{{- end -}}
securityContext:
  {{- toYaml $security | nindent 2 }}
resources:
  {{- .values.resources | default dict | toYaml | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
{{- with .values.envFrom }}
envFrom:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- /* Each name once, or a server-side apply fails. */}}
{{- $env := dict }}
{{- range list .env (ternary dict .root.Values.env (has .component (list "etcd" "test"))) .values.env }}
{{- range $name, $value := . }}{{ $_ := set $env $name $value }}{{ end }}
{{- end }}
env:
  {{- /* References come first, so that any value may use one as $(NAME). */}}
  {{- range $name, $value := $env }}
  {{- if kindIs "map" $value }}
  - {{ merge (dict "name" $name) $value | toYaml | indent 4 | trim }}
  {{- end }}
  {{- end }}
  {{- range $name, $value := $env }}
  {{- if not (or (kindIs "map" $value) (kindIs "invalid" $value)) }}
  - name: {{ $name | quote }}
    value: {{ include "flotilla.text" $value | quote }}
  {{- end }}
  {{- end }}
{{- end }}

{{/* A container's arguments. */}}
{{- define "flotilla.extraArgs" -}}
{{- $arguments := list }}
{{- range .extraArgs }}{{ $arguments = append $arguments (include "flotilla.text" .) }}{{ end }}
{{- toJson $arguments }}
{{- end }}

{{/* Takes "volumes", a list of {name, path, source, writable}, and ends a pod's last container. */}}
{{- define "flotilla.volumes" -}}
{{- $shared := ternary dict .root.Values.AsMap (has .component (list "etcd" "test")) }}
    volumeMounts:
      {{- range .volumes }}
      - {name: {{ .name }}, mountPath: {{ .path }}{{ if not .writable }}, readOnly: true{{ end }}}
      {{- end }}
      {{- with concat ($shared.extraVolumeMounts | default list) (.values.extraVolumeMounts | default list) }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
volumes:
  {{- range .volumes }}
  {{- if .source }}
  - name: {{ .name }}
    {{- toYaml .source | nindent 4 }}
  {{- end }}
  {{- end }}
  {{- with concat ($shared.extraVolumes | default list) (.values.extraVolumes | default list) }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
