# Put this into the `plugins` of llm-d's EndpointPickerConfig, in place of its precise-prefix-cache-producer.
# By default llm-d has no weight for UCM's disk, whose medium is STORAGE.
- type: precise-prefix-cache-producer
  parameters:
    tokenProcessorConfig:
      blockSizeTokens: 16 # This must equal vLLM's --block-size.
    indexerConfig:
      kvCacheBackendConfigs:
        - {name: gpu, weight: 1.0}
        - {name: cpu, weight: 0.8}
        - {name: storage, weight: 0.4}
