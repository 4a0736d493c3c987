{{- define "flotilla.routerEnv" -}}
FLOTILLA_HOST: {{ include "flotilla.anyAddress" . | quote }}
FLOTILLA_RESUME_TIMEOUT: {{ toJson .Values.router.resumeTimeoutSeconds }}
FLOTILLA_SHUTDOWN_TIMEOUT: {{ toJson .Values.router.shutdownTimeoutSeconds }}
{{- with .Values.router.shutdownDelaySeconds }}
FLOTILLA_SHUTDOWN_DELAY: {{ toJson . }}
{{- end }}
{{- with .Values.router.allowedMediaDomains }}
FLOTILLA_ALLOWED_MEDIA_DOMAINS: {{ join "," . | quote }}
{{- end }}
{{- if include "flotilla.apiKeysSecret" . }}
FLOTILLA_API_KEYS_FILE: /etc/flotilla/api-keys
{{- end }}
{{- if .Values.tls.existingSecret }}
FLOTILLA_TLS_CERT_FILE: /etc/flotilla/tls/tls.crt
FLOTILLA_TLS_KEY_FILE: /etc/flotilla/tls/tls.key
{{- end }}
{{- end }}

{{- define "flotilla.routerVolumes" -}}
{{- with include "flotilla.apiKeysSecret" . }}
- {name: api-keys, path: /etc/flotilla/api-keys, source: {secret: {secretName: {{ quote . }}}}}
{{- end }}
{{- with .Values.tls.existingSecret }}
- {name: tls, path: /etc/flotilla/tls, source: {secret: {secretName: {{ quote . }}}}}
{{- end }}
{{- end }}

{{- $router := .Values.router }}
{{- $context := dict "root" . "component" "router" "values" $router }}
{{- $scheme := include "flotilla.scheme" . | upper }}
{{- include "flotilla.deploymentHead" (merge (dict "wanted" $router.replicas) $context) }}
  strategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  progressDeadlineSeconds: {{ toJson .Values.worker.rollout.progressDeadlineSeconds }}
  template:
    {{- include "flotilla.podMetadata" (merge (dict "annotations" (include "flotilla.roleAnnotations" . | fromYaml)) $context) | nindent 4 }}
    spec:
      {{- include "flotilla.podFields" $context | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $router.shutdownDelaySeconds $router.shutdownTimeoutSeconds 10 }}
      containers:
        - name: router
          {{- include "flotilla.image" (dict "root" .) | nindent 10 }}
          command: [flotilla, router]
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          # A router joins the Service once a model can answer, however long that takes. Then it stays, since while no
          # replica serves it holds requests that an empty Service would refuse.
          startupProbe:
            httpGet: {path: {{ ternary "/health" "/ready" (empty (include "flotilla.modelsFile" .)) }}, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 1000000
          readinessProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- include "flotilla.liveness" (dict "port" "http" "scheme" $scheme) | nindent 10 }}
      {{- include "flotilla.roleContainerEnd" (merge (dict "env" (include "flotilla.routerEnv" .) "volumes" (include "flotilla.routerVolumes" .)) $context) | trimPrefix "\n" | nindent 6 }}
{{- include "flotilla.disruptionBudget" $context }}
{{- include "flotilla.headlessService" (merge (dict "ports" (dict "http" 8000)) $context) }}
