{{- $own := printf "namespace=%q, job=\"%s-admin\"" .Release.Namespace (include "gpulb.name" .) }}
{{- $selector := .Values.keda.selector | default $own }}
{{- $prefix := .Values.keda.dcgmLabelPrefix }}
{{- range $pool, $engine := include "gpulb.engines" . | fromYaml }}
{{- with $engine.autoscale }}
{{- $onGpus := eq $engine.scaleOn "gpuUtilization" }}
{{- $min := dig "min" 1 . | int }}
{{- if and $onGpus (eq $min 0) }}
{{- fail (printf "engines.%s: with no pod there is no GPU utilization, so autoscale.min must be 1 or more" $pool) }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $engine.name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- toYaml $engine.labels | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ $engine.name }}}
  minReplicaCount: {{ $min }}
  maxReplicaCount: {{ required (printf "engines.%s.autoscale.max is required" $pool) .max }}
  {{- if not $onGpus }}
  pollingInterval: 5
  # gpulb has waited for scale_down_after already.
  cooldownPeriod: 60
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 60}
  {{- end }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "an engine with autoscale needs keda.prometheusAddress" $.Values.keda.prometheusAddress | quote }}
        # A lost scrape must not read as an idle fleet.
        ignoreNullValues: "false"
        {{- if $onGpus }}
        threshold: {{ quote $engine.targetGpuUtilization }}
        query: >-
          sum(avg by ({{ $prefix }}pod) (avg_over_time(DCGM_FI_DEV_GPU_UTIL{
          {{ $prefix }}namespace="{{ $.Release.Namespace }}", {{ $prefix }}pod=~"{{ $engine.name }}-[^-]+-[^-]+"}[2m])))
        {{- else }}
        threshold: "1"
        query: {{ printf "max(gpulb_desired_backends{%s, pool=%q})" $selector $pool | quote }}
        {{- end }}
{{- end }}
{{- end }}
