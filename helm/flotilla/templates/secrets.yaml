{{/* What is generated is read back from the cluster on every upgrade, so all revisions hold the same. */}}

{{- define "flotilla.apiKeysSecret" -}}
{{- if and .Values.auth.apiKeys .Values.auth.existingSecret }}{{ fail "set only one of auth.apiKeys and auth.existingSecret" }}{{ end }}
{{- if .Values.auth.apiKeys }}{{ include "flotilla.fullname" . }}-api-keys{{ else }}{{ .Values.auth.existingSecret }}{{ end }}
{{- end }}

{{/* Takes "root", "name", "data" in base64, and "type". */}}
{{- define "flotilla.secret" }}
---
apiVersion: v1
kind: Secret
{{ include "flotilla.metadata" (pick . "root" "name") }}
type: {{ .type | default "Opaque" }}
data:
  {{- toYaml .data | nindent 2 }}
{{- end }}

{{/* A certificate for "host" from an authority of its own, whose key is thrown away. Nothing renews it, so it lasts. */}}
{{- define "flotilla.certificateSecret" }}
{{- $data := (lookup "v1" "Secret" .root.Release.Namespace .name).data }}
{{- if not $data }}
{{- $authority := genCA (printf "%s-ca" .name) 36500 }}
{{- $issued := genSignedCert .name nil (list .host) 36500 $authority }}
{{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $issued.Cert) "tls.key" (b64enc $issued.Key) }}
{{- end }}
{{- include "flotilla.secret" (dict "root" .root "name" .name "data" $data "type" "kubernetes.io/tls") }}
{{- end }}

{{- $name := include "flotilla.fullname" . }}
{{- if not .Values.clusterSecret.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (printf "%s-cluster" $name)).data }}
{{- include "flotilla.secret" (dict "root" . "name" (printf "%s-cluster" $name) "data" ($kept | default (dict "cluster-secret" (randAlphaNum 48 | b64enc)))) }}
{{- end }}

{{- if and .Values.mutualTls.enabled (not .Values.mutualTls.existingSecret) }}
{{- if ne .Values.mutualTls.serverName "flotilla" }}{{ fail "mutualTls.serverName is for a certificate of your own; set mutualTls.existingSecret too" }}{{ end }}
{{- include "flotilla.certificateSecret" (dict "root" . "name" (printf "%s-cluster-tls" $name) "host" "flotilla") }}
{{- end }}

{{- if not (or .Values.externalEtcd.endpoints .Values.etcd.existingSecret) }}
{{- include "flotilla.certificateSecret" (dict "root" . "name" (printf "%s-etcd" $name) "host" (printf "*.%s-etcd.%s.svc" $name .Release.Namespace)) }}
{{- end }}

{{- with .Values.hub.token }}
{{- if $.Values.hub.existingSecret }}{{ fail "set only one of hub.token and hub.existingSecret" }}{{ end }}
{{- include "flotilla.secret" (dict "root" $ "name" (printf "%s-hub" $name) "data" (dict "token" (trim . | b64enc))) }}
{{- end }}

{{- with .Values.auth.apiKeys }}
{{- $data := dict }}
{{- range $owner, $key := . }}{{ $_ := set $data $owner (trim $key | b64enc) }}{{ end }}
{{- include "flotilla.secret" (dict "root" $ "name" (include "flotilla.apiKeysSecret" $) "data" $data) }}
{{- end }}
