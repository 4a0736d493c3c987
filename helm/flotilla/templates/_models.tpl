{{/* The pools and the models, with their defaults filled in and checked against each other. */}}

{{/* A map from each pool's name to its values, as YAML. */}}
{{- define "flotilla.pools" -}}
{{- $given := dict }}
{{- range $name, $pool := .Values.pools }}
{{- if not (kindIs "invalid" $pool) }}{{ $_ := set $given $name $pool }}{{ end }}
{{- end }}
{{- $pools := dict }}
{{- range $name, $own := $given | default (dict "default" dict) }}
{{- $pool := mergeOverwrite (deepCopy $.Values.worker) (deepCopy $own) }}
{{- $_ := set $pool "device" ($pool.device | default $.Values.device) }}
{{- $_ := set $pool "processes" (ternary $pool.gpus 1 (eq $pool.device "cuda")) }}
{{- $_ := set $pools $name $pool }}
{{- end }}
{{- toYaml $pools }}
{{- end }}

{{/* A list of the models, each with its name and pool, as YAML. */}}
{{- define "flotilla.models" -}}
{{- $pools := include "flotilla.pools" . | fromYaml | keys | sortAlpha }}
{{- $models := deepCopy (.Values.models | default list) }}
{{- if .Values.model }}
{{- $models = prepend $models (set (deepCopy (.Values.modelOptions | default dict)) "source" .Values.model) }}
{{- else if .Values.modelOptions }}
{{- fail "modelOptions is set, but model is not. Set model, or put the options in an entry of models" }}
{{- end }}
{{- $taken := dict }}
{{- range $model := $models }}
{{- $_ := set $model "name" ($model.name | default $model.source) }}
{{- $_ := set $model "pool" ($model.pool | default (ternary (first $pools) "default" (eq (len $pools) 1))) }}
{{- if not (has $model.pool $pools) }}
{{- fail (printf "model %q is for pool %q, which does not exist. Set its pool to one of: %s" $model.name $model.pool (join ", " $pools)) }}
{{- end }}
{{- if and (hasPrefix "/models/" $model.source) (not $.Values.modelVolume) }}
{{- $mounted := false }}
{{- range $.Values.extraVolumeMounts }}{{ $mounted = or $mounted (hasPrefix .mountPath $model.source) }}{{ end }}
{{- range dig "extraVolumeMounts" list $.Values.coordinator }}{{ $mounted = or $mounted (hasPrefix .mountPath $model.source) }}{{ end }}
{{- if not $mounted }}{{ fail (printf "model %q is a folder, but nothing is mounted at /models. Set modelVolume" $model.source) }}{{ end }}
{{- end }}
{{- if and $model.dp (or (hasKey $model "minReplicas") (hasKey $model "maxReplicas")) }}
{{- fail (printf "model %q has both dp and minReplicas or maxReplicas. dp sets both, so leave out one or the other" $model.name) }}
{{- end }}
{{- if and (int $model.maxReplicas) (gt (int $model.minReplicas) (int $model.maxReplicas)) }}
{{- fail (printf "model %q has minReplicas %v, which is above its maxReplicas, %v" $model.name $model.minReplicas $model.maxReplicas) }}
{{- end }}
{{- range prepend ($model.aliases | default list) $model.name | uniq }}
{{- if hasKey $taken . }}{{ fail (printf "two models answer to %q. Give one another name" .) }}{{ end }}
{{- $_ := set $taken . true }}
{{- end }}
{{- end }}
{{- toYaml $models }}
{{- end }}

{{/* What `flotilla coordinator --models-file` reads. */}}
{{- define "flotilla.modelsFile" -}}
{{- range $model := include "flotilla.models" . | fromYamlArray }}
{{- $words := list (printf "--model=%s" $model.source) }}
{{- range prepend ($model.aliases | default list) $model.name | uniq }}
{{- $words = append $words (printf "--served-model-name=%s" .) }}
{{- end }}
{{- range $name, $path := $model.lora }}
{{- if $path }}{{ $words = append $words (printf "--lora=%s=%s" $name $path) }}{{ end }}
{{- end }}
{{- range $field, $value := omit $model "source" "name" "aliases" "lora" "extraArgs" }}
{{- if kindIs "bool" $value }}
{{- $words = append $words (printf "--%s%s" (ternary "" "no-" $value) (kebabcase $field)) }}
{{- else if not (kindIs "invalid" $value) }}
{{- $words = append $words (printf "--%s=%s" (kebabcase $field) (include "flotilla.text" $value)) }}
{{- end }}
{{- end }}
{{- $quoted := list }}
{{- range concat $words ($model.extraArgs | default list) }}
{{- $word := include "flotilla.text" . }}
{{- $quoted = append $quoted (ternary $word (replace "'" "'\\''" $word | printf "'%s'") (regexMatch "^[A-Za-z0-9_./=:@+-]+$" $word)) }}
{{- end }}
{{- printf "%s\n" (join " " $quoted) }}
{{- end }}
{{- end }}
