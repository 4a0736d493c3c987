{{- $http := .Values.ingress.http }}
{{- $grpc := .Values.ingress.grpc }}
{{- if and $http.enabled $grpc.enabled (eq $http.className $grpc.className) }}
{{- range $grpc.hosts | default (list "") }}
{{- if has . ($http.hosts | default (list "")) }}{{ fail (printf "ingress.http and ingress.grpc both claim %s. Give each hosts of its own" (. | default "every host")) }}{{ end }}
{{- end }}
{{- end }}
{{- range $protocol, $ingress := .Values.ingress }}
{{- if $ingress.enabled }}
{{- /* ingress-nginx would otherwise buffer streams, cut them after a minute and refuse bodies over 1 MB. */}}
{{- $nginx := dict "backend-protocol" (printf "%s%s" (upper $protocol) (ternary "" "S" (empty $.Values.tls.existingSecret))) "proxy-buffering" "off" "proxy-read-timeout" "3600" "proxy-send-timeout" "3600" "proxy-body-size" "0" }}
{{- $annotations := deepCopy ($ingress.annotations | default dict) }}
{{- range $key, $value := $nginx }}
{{- $key = printf "nginx.ingress.kubernetes.io/%s" $key }}
{{- if not (hasKey $annotations $key) }}{{ $_ := set $annotations $key $value }}{{ end }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
{{ include "flotilla.metadata" (dict "root" $ "component" "router" "name" (printf "%s-%s" (include "flotilla.fullname" $) $protocol) "annotations" $annotations) }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - secretName: {{ quote . }}
      hosts: {{ $ingress.hosts | default list | toJson }}
  {{- end }}
  rules:
    {{- range $ingress.hosts | default (list "") }}
    - http:
        paths:
          {{- range $ingress.paths }}
          - path: {{ quote . }}
            pathType: Prefix
            backend:
              service:
                name: {{ include "flotilla.fullname" $ }}
                port: {name: {{ $protocol }}}
          {{- end }}
      {{- with . }}
      host: {{ quote . }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
