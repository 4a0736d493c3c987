{{- define "flotilla.testKeyName" -}}
{{- $keys := .Values.auth.apiKeys }}
{{- with .Values.auth.existingSecret }}{{ $keys = (lookup "v1" "Secret" $.Release.Namespace .).data }}{{ end }}
{{- .Values.test.apiKeyName | default ($keys | default dict | keys | sortAlpha | first) | default "" }}
{{- end }}

{{- define "flotilla.testEnv" -}}
FLOTILLA_URL: {{ .Values.test.url | default (printf "%s://%s:%d" (include "flotilla.scheme" .) (include "flotilla.serviceHost" .) (int .Values.service.httpPort)) | quote }}
{{- if and .Values.tls.existingSecret .Values.tls.caKey }}
FLOTILLA_CA_FILE: /etc/flotilla/tls/ca.crt
{{- end }}
{{- if and (include "flotilla.apiKeysSecret" .) (include "flotilla.testKeyName" .) }}
FLOTILLA_API_KEY:
  valueFrom:
    secretKeyRef: {name: {{ include "flotilla.apiKeysSecret" . | quote }}, key: {{ include "flotilla.testKeyName" . | quote }}}
{{- end }}
{{- end }}

{{- $values := pick .Values.router "nodeSelector" "tolerations" "podSecurityContext" "securityContext" "resources" }}
{{- $context := dict "root" . "component" "test" "values" $values }}
{{- $hasCa := and .Values.tls.existingSecret .Values.tls.caKey }}
apiVersion: v1
kind: Pod
{{ include "flotilla.metadata" (dict "root" . "component" "test" "annotations" (dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded")) }}
spec:
  restartPolicy: Never
  {{- include "flotilla.podFields" $context | nindent 2 }}
  containers:
    {{- range $index, $model := include "flotilla.models" . | fromYamlArray | default (list dict) }}
    - name: model-{{ $index }}
      {{- include "flotilla.image" (dict "root" $) | nindent 6 }}
      command:
        - flotilla
        - chat
        - --message=What is a flotilla?
        - --max-tokens=16
        {{- with $model.name }}
        - {{ printf "--model=%s" . | replace "$" "$$" | quote }}
        {{- end }}
      {{- include "flotilla.containerFields" (merge (dict "env" (include "flotilla.testEnv" $ | fromYaml)) $context) | nindent 6 }}
      {{- if $hasCa }}
      volumeMounts:
        - {name: ca, mountPath: /etc/flotilla/tls, readOnly: true}
      {{- end }}
    {{- end }}
  {{- if $hasCa }}
  volumes:
    - name: ca
      secret:
        secretName: {{ quote .Values.tls.existingSecret }}
        items: [{key: {{ quote .Values.tls.caKey }}, path: ca.crt}]
  {{- end }}
