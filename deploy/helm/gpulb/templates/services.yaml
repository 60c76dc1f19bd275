{{- $name := include "gpulb.name" . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpulb.proxyLabels" . | nindent 4 }}
  {{- include "gpulb.given" (list .Values.service "annotations") | indent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "gpulb.proxyLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: clients}
---
# Apart from the clients' Service, so that exposing that one exposes nothing else.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-admin
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpulb.proxyLabels" . | nindent 4 }}
spec:
  selector: {{- include "gpulb.proxyLabels" . | nindent 4 }}
  ports:
    - {name: admin, port: 8401, targetPort: admin}
    - {name: agents, port: 8402, targetPort: agents}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpulb.proxyLabels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "gpulb.proxyLabels" . | nindent 6 }}
  endpoints:
    - port: admin
      interval: {{ .Values.serviceMonitor.interval }}
      authorization:
        credentials: {name: {{ include "gpulb.secretName" . }}, key: admin-token}
{{- end }}
