apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpulb.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpulb.proxyLabels" . | nindent 4 }}
data:
  gpulb.yaml: |
    {{- include "gpulb.config" . | nindent 4 }}
{{- if not .Values.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "gpulb.name" .)).data | default dict }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "gpulb.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpulb.proxyLabels" . | nindent 4 }}
data:
  {{- range list "admin-token" "agent-secret" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) }}
  {{- end }}
{{- end }}
