{{- $service := .Values.service }}
{{- $isExposed := ne $service.type "ClusterIP" }}
apiVersion: v1
kind: Service
{{ include "flotilla.metadata" (dict "root" . "component" "router" "name" (include "flotilla.fullname" .) "annotations" $service.annotations) }}
spec:
  type: {{ $service.type }}
  {{- if and $isExposed $service.externalTrafficPolicy }}
  externalTrafficPolicy: {{ $service.externalTrafficPolicy }}
  {{- end }}
  {{- if eq $service.type "LoadBalancer" }}
  {{- range $field, $value := pick $service "loadBalancerClass" "loadBalancerSourceRanges" }}
  {{- with $value }}
  {{ $field }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  {{- end }}
  selector:
    {{- include "flotilla.selectorLabels" (dict "root" . "component" "router") | nindent 4 }}
  ports:
    {{- range list "http" "grpc" }}
    - name: {{ . }}
      port: {{ get $service (printf "%sPort" .) | int }}
      targetPort: {{ . }}
      appProtocol: {{ ternary "https" (ternary "http" "kubernetes.io/h2c" (eq . "http")) (not (empty $.Values.tls.existingSecret)) }}
      {{- with and $isExposed (get $service (printf "%sNodePort" .)) }}
      nodePort: {{ int . }}
      {{- end }}
    {{- end }}
