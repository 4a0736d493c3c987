{{/* Names, labels and images. Those that describe a component take (dict "root" $ "component" NAME ["pool" NAME]). */}}

{{- define "flotilla.name" -}}
{{- .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* Short enough for every suffix. A name that had to be cut ends in a hash of the whole, and so stays its own. */}}
{{- define "flotilla.fullname" -}}
{{- $name := include "flotilla.name" . }}
{{- $full := .Values.fullnameOverride | default (ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name)) | replace "." "-" }}
{{- if gt (len $full) 35 }}{{ $full | trunc 28 | trimSuffix "-" }}-{{ sha256sum $full | trunc 6 }}{{ else }}{{ $full }}{{ end }}
{{- end }}

{{- define "flotilla.componentName" -}}
{{ include "flotilla.fullname" .root }}-{{ .component }}{{ if and .pool (ne .pool "default") }}-{{ .pool }}{{ end }}
{{- end }}

{{- define "flotilla.selectorLabels" -}}
app.kubernetes.io/name: {{ include "flotilla.name" .root | quote }}
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- with .component }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- with .pool }}
flotilla/pool: {{ . | quote }}
{{- end }}
{{- end }}

{{/* Pods do without these, so that a new version of the chart alone restarts nothing. */}}
{{- define "flotilla.labels" -}}
{{- $chart := .root.Chart }}
{{- $release := dict "app.kubernetes.io/version" $chart.AppVersion "app.kubernetes.io/managed-by" .root.Release.Service "helm.sh/chart" (printf "%s-%s" $chart.Name $chart.Version | replace "+" "_" | trunc 63 | trimSuffix "-") }}
{{- include "flotilla.strings" (merge (include "flotilla.selectorLabels" . | fromYaml) $release (.labels | default dict) .root.Values.commonLabels) }}
{{- end }}

{{/* An object's metadata. It also takes "name", "namespace", "labels" and "annotations". */}}
{{- define "flotilla.metadata" -}}
metadata:
  name: {{ .name | default (include "flotilla.componentName" .) }}
  namespace: {{ .namespace | default .root.Release.Namespace | quote }}
  labels:
    {{- include "flotilla.labels" . | nindent 4 }}
  {{- with .annotations }}
  annotations:
    {{- include "flotilla.strings" . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* A scalar as it was typed. toString would give 1e+06 for a million. */}}
{{- define "flotilla.text" -}}
{{- if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end }}
{{- end }}

{{/* A map with its values as strings, since --set makes numbers and booleans of whatever looks like one. */}}
{{- define "flotilla.strings" -}}
{{- $strings := dict }}
{{- range $key, $value := . }}
{{- if not (kindIs "invalid" $value) }}{{ $_ := set $strings $key (include "flotilla.text" $value) }}{{ end }}
{{- end }}
{{- toYaml $strings }}
{{- end }}

{{/* Takes "root", "image" (its values), "tag" and "digest". */}}
{{- define "flotilla.imageFields" -}}
{{- $name := list (.root.Values.global.imageRegistry | default .image.registry | default "" | trimSuffix "/") .image.repository | compact | join "/" -}}
image: {{ ternary (printf "%s:%v" $name .tag) (printf "%s@%s" $name .digest) (empty .digest) | quote }}
imagePullPolicy: {{ .image.pullPolicy }}
{{- end }}

{{/* Takes "root" and "cuda". */}}
{{- define "flotilla.image" -}}
{{- $image := .root.Values.image }}
{{- $tag := $image.tag | default .root.Chart.AppVersion | include "flotilla.text" }}
{{- if .cuda }}
{{- include "flotilla.imageFields" (dict "root" .root "image" $image "tag" ($image.cudaTag | default (printf "%s-cuda" $tag) | include "flotilla.text") "digest" $image.cudaDigest) }}
{{- else }}
{{- include "flotilla.imageFields" (dict "root" .root "image" $image "tag" $tag "digest" $image.digest) }}
{{- end }}
{{- end }}

{{- define "flotilla.serviceAccountName" -}}
{{- .Values.serviceAccount.name | default (ternary (include "flotilla.fullname" .) "default" .Values.serviceAccount.create) }}
{{- end }}

{{- define "flotilla.serviceHost" -}}
{{ include "flotilla.fullname" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "flotilla.scheme" -}}
{{ ternary "http" "https" (empty .Values.tls.existingSecret) }}
{{- end }}

{{- define "flotilla.anyAddress" -}}
{{ ternary "[::]" "0.0.0.0" (eq .Values.ipFamily "IPv6") }}
{{- end }}
