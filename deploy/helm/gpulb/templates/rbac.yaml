{{- $name := include "gpulb.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpulb.proxyLabels" . | nindent 4 }}
  {{- include "gpulb.given" (list .Values.serviceAccount "annotations") | indent 2 }}
{{- if .Values.rbac.create }}
{{- $namespaces := list }}
{{- range (include "gpulb.config" . | fromYaml).pools }}
{{- with dig "discovery" "kubernetes" "" (. | default dict) }}
{{- $source := kindIs "map" . | ternary . dict }}
{{- if not $source.api_server }}
{{- $namespaces = append $namespaces ($source.namespace | default $.Release.Namespace) }}
{{- end }}
{{- end }}
{{- end }}
{{- /* Releases of one name in two namespaces may both read a third. */}}
{{- $role := printf "%s.%s" $name .Release.Namespace }}
{{- range uniq $namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  namespace: {{ quote . }}
  labels: {{- include "gpulb.proxyLabels" $ | nindent 4 }}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role }}
  namespace: {{ quote . }}
  labels: {{- include "gpulb.proxyLabels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- end }}
