{{- $monitoring := .Values.monitoring }}
{{- $name := include "flotilla.fullname" . }}
{{- if $monitoring.serviceMonitor.enabled }}
{{- $ports := list "http" "internal" "metrics" }}
{{- range include "flotilla.pools" . | fromYaml }}
{{- range until (int .processes) }}{{ $ports = append $ports (printf "internal-%d" .) }}{{ end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "flotilla.metadata" (dict "root" . "name" $name "labels" $monitoring.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "flotilla.selectorLabels" (dict "root" .) | nindent 6 }}
      flotilla/service: pods
  endpoints:
    {{- range uniq $ports }}
    - port: {{ . }}
      interval: {{ $monitoring.serviceMonitor.interval }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], targetLabel: role}
      {{- if and (eq . "http") $.Values.tls.existingSecret }}
      scheme: https
      tlsConfig:
        serverName: {{ $.Values.tls.serverName | default (include "flotilla.serviceHost" $) | quote }}
        {{- with $.Values.tls.caKey }}
        ca:
          secret: {name: {{ quote $.Values.tls.existingSecret }}, key: {{ quote . }}}
        {{- end }}
      {{- end }}
    {{- end }}
{{- end }}

{{- if $monitoring.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "flotilla.metadata" (dict "root" . "name" $name "labels" $monitoring.prometheusRule.labels) }}
spec:
  {{- .Files.Get "files/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}

{{- with $monitoring.dashboards }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "flotilla.metadata" (dict "root" $ "name" (printf "%s-dashboards" $name) "namespace" .namespace "labels" .labels "annotations" .annotations) }}
data:
  {{- range $path, $_ := $.Files.Glob "files/dashboards/*.json" }}
  flotilla-{{ base $path }}: {{ $.Files.Get $path | toJson }}
  {{- end }}
{{- end }}
{{- end }}
