apiVersion: v2
name: twinpool
description: An LLM server with a prefill pool and a decode pool
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
