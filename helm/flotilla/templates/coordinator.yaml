{{- define "flotilla.coordinatorEnv" -}}
FLOTILLA_NAME: $(POD_NAME)
FLOTILLA_LISTEN: "{{ include "flotilla.anyAddress" . }}:7100"
FLOTILLA_ADVERTISE: $(POD_IP)
FLOTILLA_MODELS_FILE: /etc/flotilla/models/list
FLOTILLA_SHUTDOWN_TIMEOUT: {{ toJson .Values.coordinator.shutdownTimeoutSeconds }}
{{- end }}

{{/* The list is part of the pod, so a rollout applies it, a rollback undoes it and no pod ever has a stale copy. */}}
{{- define "flotilla.coordinatorVolumes" -}}
- name: model-list
  path: /etc/flotilla/models
  source:
    downwardAPI:
      items:
        - {path: list, fieldRef: {fieldPath: "metadata.annotations['flotilla/models']"}}
{{- end }}

{{- $coordinator := .Values.coordinator }}
{{- $context := dict "root" . "component" "coordinator" "values" $coordinator }}
{{- $annotations := set (include "flotilla.roleAnnotations" . | fromYaml) "flotilla/models" (include "flotilla.modelsFile" .) }}
{{- include "flotilla.deploymentHead" (merge (dict "wanted" $coordinator.replicas) $context) }}
  strategy:
    # The new ones all come first, so that each replica is handed over only once.
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  template:
    {{- include "flotilla.podMetadata" (merge (dict "annotations" $annotations) $context) | nindent 4 }}
    spec:
      {{- include "flotilla.podFields" $context | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $coordinator.shutdownTimeoutSeconds 10 }}
      containers:
        - name: coordinator
          {{- include "flotilla.image" (dict "root" .) | nindent 10 }}
          command: [flotilla, coordinator]
          ports:
            - {name: internal, containerPort: 7100}
          readinessProbe:
            httpGet: {path: /ready, port: internal}
            periodSeconds: 2
            timeoutSeconds: 5
          {{- include "flotilla.liveness" (dict "port" "internal") | nindent 10 }}
      {{- include "flotilla.roleContainerEnd" (merge (dict "env" (include "flotilla.coordinatorEnv" .) "volumes" (include "flotilla.coordinatorVolumes" .)) $context) | trimPrefix "\n" | nindent 6 }}
{{- include "flotilla.disruptionBudget" $context }}
{{- include "flotilla.headlessService" (merge (dict "ports" (dict "internal" 7100)) $context) }}
