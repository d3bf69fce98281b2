apiVersion: v2
name: slotpool
description: An LLM server on llama.cpp, with one worker process for each GPU
version: 0.4.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
