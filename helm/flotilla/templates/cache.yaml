{{- with .Values.cache.persistence }}
{{- if .enabled }}
apiVersion: v1
kind: PersistentVolumeClaim
{{ include "flotilla.metadata" (dict "root" $ "component" "cache" "annotations" (dict "helm.sh/resource-policy" "keep")) }}
spec:
  accessModes: {{ toJson .accessModes }}
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .size }}}
{{- end }}
{{- end }}
