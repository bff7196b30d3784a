# For the `plugins` of llm-d's EndpointPickerConfig, in place of its precise-prefix-cache-producer.
# Without these weights it has none for UCM's disk, whose medium is STORAGE.
- type: precise-prefix-cache-producer
  parameters:
    tokenProcessorConfig:
      blockSizeTokens: 16 # vLLM's --block-size.
    indexerConfig:
      kvCacheBackendConfigs:
        - {name: gpu, weight: 1.0}
        - {name: cpu, weight: 0.8}
        - {name: storage, weight: 0.4}
