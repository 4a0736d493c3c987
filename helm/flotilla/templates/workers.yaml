{{- define "flotilla.workerEnv" -}}
FLOTILLA_NAME: $(POD_NAME)
# To NCCL each pod is a host, even on the node's network.
FLOTILLA_HOST_NAME: $(POD_NAME)
FLOTILLA_POOL: {{ quote .pool }}
FLOTILLA_DEVICE: {{ .values.device }}
FLOTILLA_LISTEN: "{{ include "flotilla.anyAddress" .root }}:{{ int .values.port }}"
FLOTILLA_ADVERTISE: $(POD_IP)
FLOTILLA_SHUTDOWN_TIMEOUT: {{ toJson .values.shutdownTimeoutSeconds }}
{{- with .values.memory }}
FLOTILLA_MEMORY: {{ toJson . }}
{{- end }}
{{- with .values.threads }}
FLOTILLA_THREADS: {{ toJson . }}
{{- end }}
{{- if and .values.ipcLock (eq .values.device "cuda") }}
LD_LIBRARY_PATH: /usr/local/nvidia/lib64
{{- end }}
{{- end }}

{{- range $name, $pool := include "flotilla.pools" . | fromYaml }}
{{- $cuda := eq $pool.device "cuda" }}

{{- $limits := merge dict (dig "resources" "limits" dict $pool) $pool.rdmaResources }}
{{- if $cuda }}
{{- $asked := get $limits $pool.gpuResource }}
{{- if and $asked (ne (int $asked) (int $pool.gpus)) }}
{{- fail (printf "pool %q asks for %v %s in its resources, but its gpus is %v. Set only gpus" $name $asked $pool.gpuResource $pool.gpus) }}
{{- end }}
{{- $_ := set $limits $pool.gpuResource $pool.gpus }}
{{- $_ := set $pool "tolerations" (append ($pool.tolerations | default list) (dict "key" $pool.gpuResource "operator" "Exists" "effect" "NoSchedule") | uniq) }}
{{- end }}
{{- if $limits }}{{ $_ := set $pool "resources" (set ($pool.resources | default dict) "limits" $limits) }}{{ end }}

{{- $rollout := $pool.rollout }}
{{- $isAutomatic := kindIs "invalid" $rollout.maxSurge }}
{{- $mustSurge := has (toJson $rollout.maxUnavailable) (list "0" "\"0%\"") }}
{{- $surge := ternary (ternary 0 1 (and (or $cuda $pool.hostNetwork) (not $mustSurge))) $rollout.maxSurge $isAutomatic }}
{{- $hasNoSurge := has (toJson $surge) (list "0" "\"0%\"") }}
{{- if and $hasNoSurge $mustSurge }}{{ fail (printf "pool %q has both rollout.maxSurge and rollout.maxUnavailable at 0, so no pod could be replaced" $name) }}{{ end }}
{{- $unavailable := ternary (ternary 1 0 $hasNoSurge) $rollout.maxUnavailable (kindIs "invalid" $rollout.maxUnavailable) }}

{{- $ports := dict }}
{{- range until (int $pool.processes) }}{{ $_ := set $ports (printf "internal-%d" .) (add $pool.port .) }}{{ end }}
{{- $context := dict "root" $ "component" "worker" "pool" $name "values" $pool }}
---
{{ include "flotilla.deploymentHead" (merge (dict "wanted" (ternary nil $pool.replicas $pool.autoscaling.enabled)) $context) }}
  strategy:
    rollingUpdate: {maxSurge: {{ toJson $surge }}, maxUnavailable: {{ toJson $unavailable }}}
  minReadySeconds: {{ toJson $rollout.minReadySeconds }}
  progressDeadlineSeconds: {{ toJson $rollout.progressDeadlineSeconds }}
  template:
    {{- include "flotilla.podMetadata" (merge (dict "annotations" (include "flotilla.roleAnnotations" $ | fromYaml)) $context) | nindent 4 }}
    spec:
      {{- include "flotilla.podFields" $context | nindent 6 }}
      {{- if $pool.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      terminationGracePeriodSeconds: {{ add $pool.shutdownTimeoutSeconds 20 }}
      containers:
        - name: worker
          {{- include "flotilla.image" (dict "root" $ "cuda" $cuda) | nindent 10 }}
          {{- if and $cuda $pool.ipcLock }}
          # Kubernetes hands a capability only to root. This copy of setpriv carries it in its file and passes it on,
          # but starting it drops LD_LIBRARY_PATH.
          command:
            - /usr/local/libexec/setpriv-ipc-lock
            - --inh-caps=+ipc_lock
            - --ambient-caps=+ipc_lock
            - env
            - LD_LIBRARY_PATH=$(LD_LIBRARY_PATH)
            - flotilla
            - worker
          {{- else }}
          command: [flotilla, worker]
          {{- end }}
          ports:
            {{- range $port, $number := $ports }}
            - {name: {{ $port }}, containerPort: {{ $number }}}
            {{- end }}
          # The port opens before any download, but the driver may take minutes to wake a node's GPUs.
          startupProbe:
            httpGet: {path: /health, port: internal-0}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          # Ready means that the replicas of all the pod's workers serve, which is what a rollout waits for.
          readinessProbe:
            httpGet: {path: /ready, port: internal-0}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 1
          {{- include "flotilla.liveness" (dict "port" "internal-0") | nindent 10 }}
      {{- $shm := list (dict "name" "shm" "path" "/dev/shm" "writable" true "source" (dict "emptyDir" (dict "medium" "Memory" "sizeLimit" $pool.shmSize))) }}
      {{- include "flotilla.roleContainerEnd" (merge (dict "env" (include "flotilla.workerEnv" $context) "volumes" (toYaml $shm)) $context) | trimPrefix "\n" | nindent 6 }}
{{- include "flotilla.disruptionBudget" $context }}
{{- include "flotilla.headlessService" (merge (dict "ports" $ports) $context) }}
{{- end }}
