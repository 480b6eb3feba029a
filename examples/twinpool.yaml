# twinpool serve --config examples/twinpool.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
served-model-name: smol
ttft-slo-ms: 5000
itl-slo-ms: 200
max-model-len: 4096
