apiVersion: v2
name: ucm
description: A KV cache on each GPU node, which the vLLM engines there share
type: application
version: 0.2.0
appVersion: 0.2.0
