# Scales the Deployment vllm so that its GPUs average 60% utilisation, by the DCGM exporter.
# One request keeps a GPU as busy as a hundred do, so desired-backends.yaml needs fewer GPUs.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef: {name: vllm}
  minReplicaCount: 1  # With no pod there is no reading.
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # KEDA divides this total by the threshold. If Prometheus scrapes the exporter with
        # honorLabels, the labels are namespace and pod.
        query: >-
          sum(avg by (exported_pod) (avg_over_time(DCGM_FI_DEV_GPU_UTIL{
          exported_namespace="ml", exported_pod=~"vllm-[^-]+-[^-]+"}[2m])))
        threshold: "60"
        ignoreNullValues: "false"
