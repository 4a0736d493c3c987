{{- $models := include "flotilla.models" . | fromYamlArray }}
{{- range $name, $pool := include "flotilla.pools" . | fromYaml }}
{{- $scaling := $pool.autoscaling }}
{{- if $scaling.enabled }}
{{- $context := dict "root" $ "component" "worker" "pool" $name }}
{{- $names := list }}
{{- range $models }}{{ if eq .pool $name }}{{ $names = append $names .name }}{{ end }}{{ end }}
{{- if not $names }}{{ fail (printf "pool %q scales on the requests of its models, but the values list none for it" $name) }}{{ end }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail (printf "pool %q has autoscaling.minReplicas %v, which is above its maxReplicas, %v" $name $scaling.minReplicas $scaling.maxReplicas) }}
{{- end }}
{{- $targets := dict "vllm:num_requests_waiting" $scaling.targetWaitingRequests }}
{{- with $scaling.targetRunningRequests }}{{ $_ := set $targets "vllm:num_requests_running" . }}{{ end }}
{{- /* One pod at a time, as in a rollout. */}}
{{- $behavior := dict "scaleDown" (dict "stabilizationWindowSeconds" $scaling.scaleDownDelaySeconds "policies" (list (dict "type" "Pods" "value" 1 "periodSeconds" 60))) }}
---
{{- if eq $scaling.provider "keda" }}
{{- $patterns := list }}
{{- range $names }}{{ $patterns = append $patterns (regexQuoteMeta .) }}{{ end }}
{{- $routers := printf "%s-[^-]+-[^-]+" (include "flotilla.componentName" (dict "root" $ "component" "router")) }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ include "flotilla.metadata" $context }}
spec:
  scaleTargetRef:
    name: {{ include "flotilla.componentName" $context }}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      name: {{ include "flotilla.componentName" $context }}
      behavior: {{ toJson $behavior }}
  triggers:
    {{- range $metric, $target := $targets }}
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required (printf "pool %q scales with keda, so its autoscaling.prometheusUrl must be set" $name) $scaling.prometheusUrl | quote }}
        query: {{ printf "sum(%s{namespace=%q, pod=~%q, model_name=~%q})" $metric $.Release.Namespace $routers (join "|" $patterns) | quote }}
        threshold: {{ toJson $target | quote }}
      {{- with $scaling.authenticationRef }}
      authenticationRef:
        name: {{ quote . }}
      {{- end }}
    {{- end }}
{{- else }}
{{- range $names }}
{{- if not (regexMatch "^[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$" .) }}
{{- fail (printf "a HorizontalPodAutoscaler selects a model by a label's value, which %q cannot be. Give the model a name of letters, digits and - _ . or use keda" .) }}
{{- end }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "flotilla.metadata" $context }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "flotilla.componentName" $context }}
  minReplicas: {{ int $scaling.minReplicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  behavior: {{ toJson $behavior }}
  metrics:
    {{- range $metric, $target := $targets }}
    - type: External
      external:
        metric:
          name: {{ quote $metric }}
          selector:
            matchExpressions:
              - {key: model_name, operator: In, values: {{ toJson $names }}}
        target: {type: AverageValue, averageValue: {{ toJson $target | quote }}}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
