# vLLM on spot nodes, which overflows to on-demand ones. KEDA scales both.
#
#   helm install gpulb deploy/helm/gpulb -f deploy/helm/gpulb/example.yaml

engineDefaults:
  image: vllm/vllm-openai:v0.11.0
  args: [--model, Qwen/Qwen3-8B]

engines:
  spot:
    nodeSelector: {karpenter.sh/capacity-type: spot}
    autoscale: {min: 0, max: 8}
    drainSeconds: 90
    agent:
      args: [--cloud=aws]
  on-demand:
    nodeSelector: {karpenter.sh/capacity-type: on-demand}
    autoscale: {min: 1, max: 2}

config:
  pools:
    spot:
      spill_to: on-demand

serviceMonitor:
  enabled: true
keda:
  prometheusAddress: http://prometheus-operated.monitoring:9090
