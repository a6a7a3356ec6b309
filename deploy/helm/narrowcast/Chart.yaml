apiVersion: v2
name: narrowcast
description: A gRPC inference server that lowers a model's precision and measures that the answers hold
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
