{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $release := include "flotilla.selectorLabels" (dict "root" .) | fromYaml }}
{{- $roles := dict "key" "app.kubernetes.io/component" "operator" "In" "values" (list "router" "coordinator" "worker") }}
{{- $members := list (dict "podSelector" (dict "matchLabels" $release "matchExpressions" (list $roles))) }}
{{- $workerPorts := list }}
{{- $usesHostNetwork := false }}
{{- range include "flotilla.pools" . | fromYaml }}
{{- $usesHostNetwork = or $usesHostNetwork .hostNetwork }}
{{- $first := int .port }}
{{- range until (int .processes) }}{{ $workerPorts = append $workerPorts (add $first .) }}{{ end }}
{{- end }}
{{- if $usesHostNetwork }}
{{- range $policy.nodeCidrs | default (list "0.0.0.0/0" "::/0") }}{{ $members = append $members (dict "ipBlock" (dict "cidr" .)) }}{{ end }}
{{- end }}

{{- /* For each component, who may call on which ports. No ports is all, since workers pick those that they meet on. */}}
{{- $tester := dict "podSelector" (dict "matchLabels" (include "flotilla.selectorLabels" (dict "root" . "component" "test") | fromYaml)) }}
{{- $rules := dict
  "router" (list (dict "from" (ternary list (append ($policy.clients | default list) $tester) (empty $policy.clients)) "ports" (list 8000 8001)))
  "coordinator" (list (dict "from" $members "ports" (list 7100)))
  "worker" (list (dict "from" $members)) }}
{{- if not .Values.externalEtcd.endpoints }}
{{- $peers := dict "podSelector" (dict "matchLabels" (include "flotilla.selectorLabels" (dict "root" . "component" "etcd") | fromYaml)) }}
{{- $_ := set $rules "etcd" (list (dict "from" $members "ports" (list 2379)) (dict "from" (list $peers) "ports" (list 2379 2380))) }}
{{- end }}
{{- $metricsPorts := dict "router" (list 8000) "coordinator" (list 7100) "worker" (uniq $workerPorts) "etcd" (list 2381) }}

{{- range $component, $allowed := $rules }}
{{- with $policy.monitoring }}{{ $allowed = append $allowed (dict "from" . "ports" (get $metricsPorts $component)) }}{{ end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "flotilla.metadata" (dict "root" $ "component" $component) }}
spec:
  podSelector:
    matchLabels:
      {{- include "flotilla.selectorLabels" (dict "root" $ "component" $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $allowed }}
    {{- $rule := dict }}
    {{- with .from }}{{ $_ := set $rule "from" . }}{{ end }}
    {{- range .ports }}{{ $_ := set $rule "ports" (append ($rule.ports | default list) (dict "protocol" "TCP" "port" .)) }}{{ end }}
    {{- list $rule | toYaml | nindent 4 }}
    {{- end }}
{{- end }}
{{- end }}
