# Scales the Deployment vllm to what gpulb asks for. Its pool needs `autoscale`, with the same min
# and max. Kubernetes picks the pod to stop, and gpulb drains it as it terminates.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef: {name: vllm}
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 5
  # gpulb has waited for scale_down_after already.
  cooldownPeriod: 60
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 60}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # Each replica of gpulb publishes the whole pool's figure, so they must not be summed.
        query: max(gpulb_desired_backends{pool="default"})
        threshold: "1"
        # A lost scrape must not read as an idle fleet.
        ignoreNullValues: "false"
