apiVersion: v2
name: flotilla
description: Distributed inference for Hugging Face language models, over OpenAI's HTTP API and gRPC
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
keywords: [llm, inference, openai, gpu]
