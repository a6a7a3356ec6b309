image:
  suffix: -cuda

device: cuda  # fails at start where no GPU works, rather than serving from the CPU

resources:
  requests: {cpu: "4", memory: 16Gi}
  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}

tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
