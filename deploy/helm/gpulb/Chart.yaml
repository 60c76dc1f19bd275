apiVersion: v2
name: gpulb
description: A load balancer for GPU inference servers, and the engines behind it
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.26.0-0"
